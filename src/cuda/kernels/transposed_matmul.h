// The CUDA matmul of a few rows with transposed minifloat weights. Blocks that share weights are
// neighbours, so that the later ones find them in the cache.
#pragma once

#include "core/sizes.h"
#include "cuda/kernels/minifloats.h"
#include "math/matmul.h"

namespace dw::cuda {

// This block's part of the matmul: kRows input rows, and one tile of outputs.
template <int kRows>
struct RowTile {
  int64_t first_row;
  int64_t column_tile;

  DW_INLINE static RowTile of(const TransposedMatmul& job) {
    const auto tiles = static_cast<int>(divide_up(job.rows, kRows));
    return {.first_row = int64_t{this_block() % tiles} * kRows,
            .column_tile = this_block() / tiles};
  }

  // Returns one input row. Rows past the end repeat the last one, and store() drops their sums.
  [[nodiscard]] DW_INLINE Values input(const TransposedMatmul& job, Dtype type, int row) const {
    return Values{job.input.data, type}.from(lesser(first_row + row, job.rows - 1) * job.inputs);
  }

  DW_INLINE void store(const TransposedMatmul& job, int row, int64_t output, float value) const {
    if (first_row + row >= job.rows || output >= job.outputs) return;
    job.output.set(((first_row + row) * job.outputs) + output, value);
  }
};

// Runs a matmul with weights of [inputs, outputs]. A thread takes four outputs, and every
// kSlices-th row of weights.
template <int kRows>
DW_INLINE void transposed_matmul(const TransposedMatmul& job) {
  constexpr int kAcross = kTransposedOutputs / kQuad;
  constexpr int kSlices = kThreads / kAcross;
  constexpr int kSums = kRows * kTransposedOutputs;
  static_assert(kSums <= kThreads);
  const auto tile = RowTile<kRows>::of(job);
  const int64_t first_output = tile.column_tile * kTransposedOutputs;
  const int across = this_thread() % kAcross * kQuad;
  const int64_t slice = this_thread() / kAcross;
  const int64_t output = first_output + across;
  const auto count =
      output < job.outputs ? static_cast<int>(divide_up(job.inputs - slice, kSlices)) : 0;
  Array<Quad, kRows> sums{};
  with_constants(job.weights, job.input.type, [&](const Packed& packed, Dtype type) {
    const auto add = [&](int step, const LoadedQuad& quad) {
      const Quad weights = quad.values(packed.format);
      DW_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const float x = tile.input(job, type, row).at(slice + (int64_t{step} * kSlices)) *
                        quad.factor(packed.format);
        DW_UNROLL
        for (int i = 0; i < kQuad; ++i) sums[row][i] = fma(weights[i], x, sums[row][i]);
      }
    };
    for_each_quad(packed, (slice * job.outputs) + output, kSlices * job.outputs, count, add);
  });

  __shared__ Array<float, kSlices * kSums> of_slices;
  DW_UNROLL
  for (int i = 0; i < kRows * kQuad; ++i) {
    const int index = (i / kQuad * kTransposedOutputs) + across + (i % kQuad);
    of_slices[(slice * kSums) + index] = sums[i / kQuad][i % kQuad];
  }
  __syncthreads();
  if (this_thread() >= kSums) return;
  float sum = 0;
  for (int each = 0; each < kSlices; ++each) sum += of_slices[(each * kSums) + this_thread()];
  tile.store(job, this_thread() / kTransposedOutputs,
             first_output + (this_thread() % kTransposedOutputs), sum);
}

}  // namespace dw::cuda
