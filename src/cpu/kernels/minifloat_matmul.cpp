// The CPU matmul's loader for any minifloats, and its transposed form. Both dequantize four rows of
// weights at a time, into a tile that stays in the L1 cache.
#include "cpu/kernels/dots.h"
#include "cpu/kernels/minifloats.h"
#include "cpu/kernels/sums.h"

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

// Computes `count` of a piece's outputs, at most kTileRows.
void find_sums(const Piece& piece, const InputRows& rows, int64_t first, int64_t count) {
  const int64_t inputs = piece.weights.width;
  Tile tile;
  std::array<float, kDotRows * kTileRows> sums;
  for (int64_t column = 0; column < inputs; column += kTileWidth) {
    const int64_t width = lesser(kTileWidth, inputs - column);
    tile.fill(piece.weights.packed(), ((piece.first + first) * inputs) + column, inputs, count,
              width);
    dot_all<Float32>({.rows = {.data = reinterpret_cast<const char*>(tile.values.data()),
                               .count = kTileRows,
                               .width = width},
                      .inputs = rows.data + column,
                      .input_count = rows.count,
                      .input_stride = rows.stride,
                      .sums = sums.data(),
                      .sum_stride = kTileRows});
    for (int64_t i = 0; i < rows.count * kTileRows; ++i) {
      float& total = piece.sums[(i / kTileRows * piece.stride) + first + (i % kTileRows)];
      total = (column == 0 ? 0 : total) + sums[static_cast<size_t>(i)];
    }
  }
}

constexpr int64_t kTransposedSums = kDotRows * 256;

// Returns the most outputs that one call of transposed_piece() takes.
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
void transposed_piece(const TransposedMatmul& job, const InputRows& rows, int64_t first,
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

inline namespace DW_ISA {

void minifloat_sums(const Piece& piece, const InputRows& rows) {
  for (int64_t first = 0; first < piece.count; first += kTileRows) {
    find_sums(piece, rows, first, lesser(kTileRows, piece.count - first));
  }
}

}  // namespace DW_ISA

template <>
void transposed_columns<kThisIsa>(const TransposedMatmul& job, const InputRows& rows, int64_t first,
                                  int64_t last) {
  for (; first < last; first += transposed_width(rows)) {
    transposed_piece(job, rows, first, lesser(transposed_width(rows), last - first));
  }
}

}  // namespace dw::cpu
