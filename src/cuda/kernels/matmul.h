// The CUDA matmul kernel for few rows (GEMV), with its fused norm, activation, gate and residual.
//
// A block takes kWeightRows rows of weights, and its threads split their columns. So a thread keeps
// its share of the input in registers, and has a load from every row in flight at once.
#pragma once

#include "cuda/kernels/inference_arguments.h"
#include "cuda/kernels/shared_row.h"

namespace dw::cuda {

// This block's part of a matmul.
template <int kRows>
struct Tile {
  Matrix matrix;
  int64_t first_output;  // in the matrix
  int64_t first_column;  // in the matmul's output
  int64_t first_row;
  // Rows past the end repeat the last one, and their sums are dropped.
  Array<const char*, kWeightRows> weights;
  Array<Values, kRows> inputs;
  Array<Spread, kRows> spreads;
};

// Returns this block's tile. Blocks that share weights are neighbours, so that the later ones find
// them in the cache.
template <int kRows>
DW_INLINE Tile<kRows> this_tile(const Matmul& job) {
  const auto row_groups = static_cast<int>(divide_up(job.rows, kRows));
  const int columns = columns_per_block(job);
  Tile<kRows> tile{};
  tile.matrix = job.matrices[0];
  tile.first_row = int64_t{this_block() % row_groups} * kRows;
  tile.first_output = int64_t{this_block() / row_groups} * columns;
  DW_UNROLL
  for (int next = 1; next < kMatrices; ++next) {
    if (tile.first_output < tile.matrix.outputs) break;
    tile.first_output -= divide_up(tile.matrix.outputs, kWeightRows) * kWeightRows;
    tile.first_column += tile.matrix.outputs;
    tile.matrix = job.matrices[next];
  }
  tile.first_column += tile.first_output;

  DW_UNROLL
  for (int i = 0; i < kWeightRows; ++i) {
    const bool is_linear = i >= columns;
    const int64_t output = tile.first_output + (is_linear ? i - columns : i);
    const Values weights = select(is_linear, job.linear.weights, tile.matrix.weights);
    tile.weights[i] = weights.from(lesser(output, tile.matrix.outputs - 1) * job.inputs).data;
  }
  DW_UNROLL
  for (int i = 0; i < kRows; ++i) {
    const Values input = job.input.from(lesser(tile.first_row + i, job.rows - 1) * job.inputs);
    tile.inputs[i] = input;
    if (job.norm.gain) {
      const auto row =
          WholeBlockRow{}(job.inputs, [&](int64_t column) { return input.at(column); });
      tile.spreads[i] = norm_spread(row, job.inputs, job.norm.function, job.norm.eps);
    }
  }
  return tile;
}

// Loads input values at `column`, and applies the norm if there is one.
template <class Width>
DW_INLINE Array<float, Width::kCount> normed_input(const Norm& norm, Values input, Spread spread,
                                                   int64_t column) {
  auto x = load_floats<Width>(input, column);
  if (!norm.gain) return x;
  const auto gain = load_floats<Width>(norm.gain, column);
  const auto shift = norm.shift ? load_floats<Width>(norm.shift, column) : decltype(x){};
  DW_UNROLL
  for (int lane = 0; lane < Width::kCount; ++lane) {
    x[lane] = norm.apply(spread, x[lane], gain[lane], shift[lane]);
  }
  return x;
}

// A thread's partial dot products, indexed by input row * kWeightRows + the row of weights.
template <int kRows>
using Sums = Array<float, kRows * kWeightRows>;

// Accumulates this thread's columns of the tile's dot products.
template <class Width, int kRows, class Load, class Unpack>
DW_INLINE void add_up(const Matmul& job, const Tile<kRows>& tile, Sums<kRows>& sums,
                      const Load& load, const Unpack& unpack) {
  constexpr int64_t kStride = int64_t{kThreads} * Width::kCount;
  for (int64_t column = int64_t{this_thread()} * Width::kCount; column < job.inputs;
       column += kStride) {
    Array<decltype(load(nullptr, 0)), kWeightRows> raw{};
    DW_UNROLL
    for (int i = 0; i < kWeightRows; ++i) raw[i] = load(tile.weights[i], column);
    DW_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const auto x = normed_input<Width>(job.norm, tile.inputs[row], tile.spreads[row], column);
      DW_UNROLL
      for (int i = 0; i < kWeightRows * Width::kCount; ++i) {
        float& sum = sums[(row * kWeightRows) + (i / Width::kCount)];
        sum = fma(unpack(raw[i / Width::kCount], i % Width::kCount), x[i % Width::kCount], sum);
      }
    }
  }
}

// As above, for weights of the given type. A constant type leaves the loop with no branch on it.
template <class Width, int kRows>
DW_INLINE void add_up(const Matmul& job, const Tile<kRows>& tile, Sums<kRows>& sums, Dtype type) {
  if (type == Dtype::kInt8) {
    add_up<Width>(
        job, tile, sums, [](const char* row, int64_t at) { return Width::load_int8(row, at); },
        [](uint32_t raw, int lane) { return unpack_int8(raw, lane); });
  } else {
    add_up<Width>(
        job, tile, sums, [&](const char* row, int64_t at) { return Width::load(row, type, at); },
        [&](const auto& raw, int lane) { return Width::unpack(raw, type, lane); });
  }
}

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

// Reduces the sums over the block, applies scale, bias, activation, gate and residual, and stores.
template <int kRows>
DW_INLINE void store_sums(const Matmul& job, const Tile<kRows>& tile, Sums<kRows>& sums) {
  constexpr int kCount = kRows * kWeightRows;
  constexpr int kLanesPerSum = kWarpSize / kCount;
  __shared__ Array<float, kWarps * kCount> of_warps;
  const float own = warp_sums<kCount, kWarpSize / 2>(sums);
  if (this_thread() % kLanesPerSum == 0) of_warps[this_thread() / kLanesPerSum] = own;
  __syncthreads();

  const int columns = columns_per_block(job);
  const int column = this_thread() % kWeightRows;
  const int64_t row = tile.first_row + (this_thread() / kWeightRows);
  const int64_t output = tile.first_output + column;
  if (this_thread() >= kCount || column >= columns) return;
  if (row >= job.rows || output >= tile.matrix.outputs) return;
  const auto total = [&](int index) {
    float sum = 0;
    for (int warp = 0; warp < kWarps; ++warp) sum += of_warps[(warp * kCount) + index];
    return sum;
  };
  const auto one = [](Values values) { return values.at(0); };
  float value = activate(job.activation, tile.matrix.finish(total(this_thread()), output, one));
  if (columns < kWeightRows) {
    value *= job.linear.finish(total(this_thread() + columns), output, one);
  }
  const int64_t index = job.index_of(row, tile.first_column + column);
  job.output.set(index, job.plus_residual(value, index, one));
}

template <int kRows>
DW_INLINE void matmul(const Matmul& job) {
  const Tile<kRows> tile = this_tile<kRows>(job);
  const Dtype type = tile.matrix.weights.type;
  const bool fits =
      job.inputs % FourValues::kCount == 0 &&
      all_fit(tile.matrix.weights, job.linear.weights, job.input, job.norm.gain, job.norm.shift);
  Sums<kRows> sums{};
  if (!fits) {
    add_up<OneValue>(job, tile, sums, type);
  } else if (type == Dtype::kFloat32) {
    add_up<FourValues>(job, tile, sums, Dtype::kFloat32);
  } else if (type == Dtype::kFloat16) {
    add_up<FourValues>(job, tile, sums, Dtype::kFloat16);
  } else if (type == Dtype::kBfloat16) {
    add_up<FourValues>(job, tile, sums, Dtype::kBfloat16);
  } else {
    add_up<FourValues>(job, tile, sums, Dtype::kInt8);
  }
  store_sums(job, tile, sums);
}

}  // namespace dw::cuda
