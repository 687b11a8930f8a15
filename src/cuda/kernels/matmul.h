// The CUDA matmul kernel for few rows (GEMV), with its fused norm, activation, gate and residual.
//
// A warp takes kWeightRows rows of weights, or a slice of them where a matrix has too few rows to
// fill the GPU. It loads weights ahead of their use, and the first before the input is ready.
#pragma once

#include "cuda/kernels/overlap.h"
#include "cuda/kernels/products.h"

namespace dw::cuda {

// Warp reduction of kCount values at once. Partners swap halves, so the work halves at each
// distance. Lane L ends with the sum of value L * kCount / kWarpSize.
template <int kCount, int kDistance, int kSize>
DW_INLINE float warp_sums(Array<float, kSize>& values) {
  if constexpr (kDistance == 0) {
    return values[0];
  } else if constexpr (kCount == 1) {
    values[0] += __shfl_xor_sync(0xffffffffU, values[0], kDistance);
    return warp_sums<1, kDistance / 2>(values);
  } else {
    const bool keeps_upper = (this_thread() & kDistance) != 0;
    DW_UNROLL
    for (int i = 0; i < kCount / 2; ++i) {
      const float lower = values[i];
      const float upper = values[i + (kCount / 2)];
      values[i] = select(keeps_upper, upper, lower) +
                  __shfl_xor_sync(0xffffffffU, select(keeps_upper, lower, upper), kDistance);
    }
    return warp_sums<kCount / 2, kDistance / 2>(values);
  }
}

// A warp's part of a tile.
struct Tile {
  int matrix;
  int first_output;  // in the matrix
  int first_column;  // in the matmul's output
};

DW_INLINE int slice_of(const MatmulLaunch& launch) {
  return (this_thread() / kWarpSize) & ((1 << launch.slice_bits) - 1);
}

DW_INLINE Tile tile_at(const MatmulLaunch& launch, int index) {
  const int per_tile = launch.outputs_per_tile();
  Tile tile{.first_output = index * per_tile};
  DW_UNROLL
  for (int i = 0; i < kMatrices - 1; ++i) {
    const auto outputs = static_cast<int>(launch.job.matrices[i].outputs);
    if (tile.first_output < outputs) break;
    tile.first_output -= (outputs + per_tile - 1) & -per_tile;
    tile.first_column += outputs;
    ++tile.matrix;
  }
  tile.first_output += (this_thread() / kWarpSize >> launch.slice_bits) * launch.outputs_per_warp();
  tile.first_column += tile.first_output;
  return tile;
}

// Returns one of a warp's rows of weights. Rows past the end repeat the last, and are not stored.
template <class Loader>
DW_INLINE WeightRow row_of(const MatmulLaunch& launch, const Tile& tile, int index) {
  const bool is_linear = index >= launch.outputs_per_warp();
  const Matrix& matrix = launch.job.matrices[tile.matrix];
  Weights weights = launch.job.matrices[0].weights;
  if constexpr (Loader::kIsAligned) weights.format = Loader::kFormat;
  weights.codes = is_linear ? launch.job.linear.weights.codes : matrix.weights.codes;
  weights.scales = is_linear ? launch.job.linear.weights.scales : matrix.weights.scales;
  return weights.row(lesser(tile.first_output + (is_linear ? index % 2 : index),
                            static_cast<int>(matrix.outputs) - 1));
}

// The output that one thread finishes and stores. Its bias and residual may be loaded early.
template <int kRows>
class Result {
 public:
  static constexpr int kSums = kRows * kWeightRows;

  DW_INLINE explicit Result(const MatmulLaunch& launch) : launch_(launch) {}

  DW_INLINE void start(const Tile& tile, int first_row) {
    const Matmul& job = launch_.job;
    index_ = -1;
    const Matrix& matrix = job.matrices[tile.matrix];
    const int row = first_row + (this_lane() / kWeightRows);
    const bool is_linear = this_lane() % kWeightRows >= launch_.outputs_per_warp();
    const int column = this_lane() & (launch_.outputs_per_warp() - 1);
    const int output = tile.first_output + column;
    if (slice_of(launch_) != 0 || this_lane() >= kSums) return;
    if (row >= job.rows || output >= matrix.outputs) return;
    bias_ = is_linear ? job.linear.plus_bias(0.0F, output, first_of)
                      : matrix.plus_bias(0.0F, output, first_of);
    if (!is_linear) index_ = job.index_of(row, tile.first_column + column);
  }

  DW_INLINE void load_residual() {
    if (index_ >= 0) residual_ = launch_.job.plus_residual(0.0F, index_, first_of);
  }

  // Reduces the sums over the slices, and stores the output. Every thread must call it.
  DW_INLINE void store(Sums<kRows>& sums) const {
    __shared__ Array<float, kWarps * kSums> of_warps;
    constexpr int kLanesPerSum = kWarpSize / kSums;
    const float own = warp_sums<kSums, kWarpSize / 2>(sums);
    const auto wait = [&] { launch_.slice_bits == 0 ? __syncwarp() : __syncthreads(); };
    wait();  // The last tile's sums may still be in use.
    if (this_thread() % kLanesPerSum == 0) of_warps[this_thread() / kLanesPerSum] = own;
    wait();
    float total = bias_;
    const int first = (this_thread() / kWarpSize * kSums) + this_lane();
    if (slice_of(launch_) != 0) return;
    DW_ROLLED
    for (int i = 0; this_lane() < kSums && i < 1 << launch_.slice_bits; ++i) {
      total += of_warps[first + (i * kSums)];
    }
    const float linear = __shfl_xor_sync(0xffffffffU, total, kWeightRows / 2);
    if (index_ < 0) return;
    const Matmul& job = launch_.job;
    const float value = activate(job.activation, total);
    job.output.set(index_, (job.linear.outputs == 0 ? value : value * linear) + residual_);
  }

 private:
  DW_INLINE static float first_of(Values values) { return values.at(0); }

  const MatmulLaunch& launch_;
  int64_t index_ = -1;  // in the output, if this thread has one
  float bias_ = 0;
  float residual_ = 0;
};

// Blocks that share weights are neighbours, so that the later ones find them in the cache.
template <class Loader, int kRows>
DW_INLINE void matmul(const MatmulLaunch& launch) {
  constexpr bool kHasRoom = kRows == 1 || !Loader::kIsScaled;  // in registers, for the result
  // NOLINTNEXTLINE(misc-const-correctness): only some kernels write it.
  __shared__ Array<Tile, kWarps> tiles;  // if there is none
  let_next_kernel_start();
  const Matmul& job = launch.job;
  const int first_row = kRows == 1 ? 0 : (this_block() & ((1 << launch.group_bits) - 1)) * kRows;
  const int first_tile = kRows == 1 ? this_block() : this_block() >> launch.group_bits;
  if (first_row >= job.rows) return;
  prefetch(job.norm.gain, job.inputs);
  prefetch(job.norm.shift, job.inputs);
  const StagedInput<Loader, kRows> input(job, first_row);
  Result<kRows> result(launch);
  Sums<kRows> sums{};
  DW_ROLLED
  for (int index = first_tile; true; index += launch.tile_stride) {
    const Tile tile = tile_at(launch, lesser(index, launch.tiles - 1));
    Products<Loader, kRows> products(job.matrices[0].weights, slice_of(launch), launch.slice_bits);
    if (index < launch.tiles)
      products.start([&](int i) { return row_of<Loader>(launch, tile, i); });
    if (index != first_tile) result.store(sums);  // of the last tile, while this one loads
    if (index >= launch.tiles) return;
    if constexpr (kHasRoom) {
      result.start(tile, first_row);
    } else if (this_lane() == 0) {
      tiles[this_thread() / kWarpSize] = tile;
    }
    if (index == first_tile) wait_for_last_kernel();
    if constexpr (kHasRoom) result.load_residual();
    sums = products.add_up(input, /*is_staged=*/index != first_tile);
    if constexpr (!kHasRoom) {
      result.start(tiles[this_thread() / kWarpSize], first_row);
      result.load_residual();
    }
    if constexpr (kRows > 1) return result.store(sums);  // A loop over tiles would spill.
  }
}

// Writes this block's piece of a row of weights as floats.
DW_INLINE void expand(const Expansion& job) {
  const int width = job.weights.width;
  const auto pieces = static_cast<int>(divide_up(width, kExpandedPerBlock));
  const int64_t output = this_block() / pieces;
  const WeightRow row = job.weights.row(output);
  const int first = (this_block() % pieces * kExpandedPerBlock) + this_thread();
  Array<float, kExpandedPerBlock / kThreads> values{};
  DW_UNROLL
  for (int i = 0; i < kExpandedPerBlock / kThreads; ++i) {
    values[i] = job.weights.at(row, lesser(first + (i * kThreads), width - 1));
  }
  DW_UNROLL
  for (int i = 0; i < kExpandedPerBlock / kThreads; ++i) {
    const int column = first + (i * kThreads);
    if (column < width) job.output.set((output * width) + column, values[i]);
  }
}

}  // namespace dw::cuda
