// The argument structs and tile sizes that the inference kernels and their launchers share.
#pragma once

#include "core/sizes.h"
#include "math/attention.h"
#include "math/matmul.h"

namespace dw::cuda {

// A matmul block reads kWeightRows rows of weights, for one row of input or for kBatchRows.
constexpr int kWeightRows = 8;
constexpr int kBatchRows = 4;

// Returns the outputs that one block computes. A gated matmul needs two rows of weights for each.
DW_INLINE int columns_per_block(const Matmul& job) {
  return job.linear.outputs == 0 ? kWeightRows : kWeightRows / 2;
}

// All that changes between decode steps. A CUDA graph's kernels read it from the GPU's memory.
struct Step {
  Tokens tokens;
  KvCache caches[kMaxLayers];  // NOLINT(*-avoid-c-arrays)
};

// The argument of the store_step kernel.
struct StepToStore {
  Step step;
  Step* destination;
};

// The argument of the attend_heads kernel.
struct AttentionLaunch {
  Attention attention;
  const Step* stored;  // If not null, it and `layer` replace `tokens` and `cache`.
  int64_t layer;
  Tokens tokens;
  KvCache cache;
};

}  // namespace dw::cuda
