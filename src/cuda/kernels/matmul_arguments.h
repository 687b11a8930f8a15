// The argument structs and tile sizes that the matmul kernels and their launchers share.
#pragma once

#include "core/sizes.h"
#include "cuda/kernels/shape.h"
#include "math/matmul.h"

namespace dw::cuda {

// A warp reads kWeightRows rows of weights, for one row of input or for kBatchRows.
constexpr int kWeightRows = 4;
constexpr int kBatchRows = 4;

// The input values that a block holds in shared memory at a time.
constexpr int kStagedValues = 8192;

// Returns the steps of loads that a thread keeps in flight. Several rows with quantized weights are
// limited by arithmetic, and need the registers.
DW_INLINE constexpr int steps_in_flight(int rows, bool is_scaled) {
  return rows > 1 && is_scaled ? 1 : 2;
}

// The argument of the matmul kernels. The job's matrices have one format.
struct MatmulLaunch {
  static constexpr bool kStartsEarly = true;

  Matmul job;
  int32_t slice_bits;   // log2 of the warps that split a row of weights
  int32_t tiles;        // of all matrices. A tile is the outputs that a block takes at a time.
  int32_t group_bits;   // log2 of the groups of input rows, rounded up. Each has its own blocks.
  int32_t tile_stride;  // the blocks of each

  // A gated matmul needs two rows of weights for each output.
  [[nodiscard]] DW_INLINE int outputs_per_warp() const {
    return job.linear.outputs == 0 ? kWeightRows : kWeightRows / 2;
  }

  [[nodiscard]] DW_INLINE int outputs_per_tile() const {
    return (kThreads / kWarpSize * outputs_per_warp()) >> slice_bits;
  }
};

constexpr int kExpandedPerBlock = 4 * kThreads;

}  // namespace dw::cuda
