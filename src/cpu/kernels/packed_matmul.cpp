// The CPU matmul with packed minifloat weights. It dequantizes four rows of weights at a time, into
// a tile that stays in the L1 cache.
#include "cpu/kernels/dots.h"
#include "cpu/kernels/minifloats.h"
#include "cpu/kernels/quantizers.h"

namespace dw::cpu {
namespace {

constexpr int64_t kTileRows = kBlockVectors;
constexpr int64_t kTileWidth = 1024;

// NOLINTBEGIN(cppcoreguidelines-pro-type-member-init): only what was written is read.
struct Tile {
  alignas(64) std::array<float, (kTileRows * kTileWidth) + kLanes> values;

  // Dequantizes rows of weights. Missing rows become zeros, as does one vector after the last.
  void fill(const Packed& weights, int64_t first, int64_t stride, int64_t rows, int64_t width) {
    for (int64_t row = 0; row < rows; ++row) {
      unpack<Float32>(weights, first + (row * stride), width,
                      reinterpret_cast<char*>(values.data() + (row * width)));
    }
    std::memset(values.data() + (rows * width), 0,
                static_cast<size_t>(((kTileRows - rows) * width) + kLanes) * sizeof(float));
  }
};

// Computes `count` outputs, at most kTileRows, for weights of [outputs, inputs].
void matmul_several(const PackedMatmul& job, const InputRows& rows, int64_t first, int64_t count) {
  Tile tile;
  std::array<float, kDotRows * kTileRows> sums;
  std::array<float, kDotRows * kTileRows> totals{};
  for (int64_t column = 0; column < job.inputs; column += kTileWidth) {
    const int64_t width = lesser(kTileWidth, job.inputs - column);
    tile.fill(job.weights, (first * job.inputs) + column, job.inputs, count, width);
    dot_all<Float32>({.rows = {.data = reinterpret_cast<const char*>(tile.values.data()),
                               .count = kTileRows,
                               .width = width},
                      .inputs = rows.data + column,
                      .input_count = rows.count,
                      .input_stride = rows.stride,
                      .sums = sums.data(),
                      .sum_stride = kTileRows});
    const auto used = static_cast<size_t>(rows.count * kTileRows);
    for (size_t i = 0; i < used; ++i) totals[i] += sums[i];
  }
  for (int64_t row = 0; row < rows.count; ++row) {
    const float* const each = totals.data() + (row * kTileRows);
    const Values to = job.output.from(((rows.first + row) * job.outputs) + first);
    for (int64_t i = 0; i < count; ++i) to.set(i, each[i]);
  }
}

constexpr int64_t kTransposedSums = kDotRows * 256;

// Returns the most outputs that one call of transposed_matmul() takes.
DW_INLINE int64_t transposed_width(const InputRows& rows) {
  return lesser(kTileWidth, kTransposedSums / rows.count / kBlockSize * kBlockSize);
}

// Prefetches part of a row of weights. Rows lie too far apart for the hardware prefetcher.
DW_INLINE void prefetch_row(const Packed& weights, int64_t first, int64_t width) {
  const char* const codes = weights.codes_at(weights.place_of(first));
  for (int64_t byte = 0; byte < width * weights.format.bits() / 8; byte += 64) {
    prefetch<kIntoL2>(codes, byte);
  }
}

// Computes `width` outputs, for weights of [inputs, outputs].
void transposed_matmul(const PackedMatmul& job, const InputRows& rows, int64_t first,
                       int64_t width) {
  constexpr int64_t kRowsAhead = 8;
  const int64_t stride = transposed_width(rows);
  Tile tile;
  alignas(64) std::array<float, kTransposedSums> sums{};
  for (int64_t input = 0; input < job.inputs; input += kTileRows) {
    const int64_t count = lesser(kTileRows, job.inputs - input);
    for (int64_t ahead = input + kRowsAhead;
         ahead < lesser(input + kRowsAhead + kTileRows, job.inputs); ++ahead) {
      prefetch_row(job.weights, (ahead * job.outputs) + first, width);
    }
    tile.fill(job.weights, (input * job.outputs) + first, job.outputs, count, width);
    for (int64_t row = 0; row < rows.count; ++row) {
      const float* const inputs = rows.data + (row * rows.stride) + input;
      const Block x = per_vector([&](size_t i) { return Floats(inputs[i]); });
      float* const each = sums.data() + (row * stride);
      for (int64_t column = 0; column < width; column += kLanes) {
        Floats sum = Floats::load_unaligned(each + column);
        const float* weights = tile.values.data() + column;
        for (const Floats& factor : x) {
          sum = xsimd::fma(Floats::load_unaligned(weights), factor, sum);
          weights += width;
        }
        sum.store_unaligned(each + column);
      }
    }
  }
  for (int64_t row = 0; row < rows.count; ++row) {
    const float* const each = sums.data() + (row * stride);
    const Values to = job.output.from(((rows.first + row) * job.outputs) + first);
    for (int64_t i = 0; i < width; ++i) to.set(i, each[i]);
  }
}
// NOLINTEND(cppcoreguidelines-pro-type-member-init)

}  // namespace

template <>
void packed_matmul<kThisIsa>(const PackedMatmul& job, const InputRows& rows, int64_t first,
                             int64_t last) {
  const int64_t step = job.is_transposed ? transposed_width(rows) : kTileRows;
  for (; first < last; first += step) {
    (job.is_transposed ? transposed_matmul : matmul_several)(job, rows, first,
                                                             lesser(step, last - first));
  }
}

}  // namespace dw::cpu
