// Dot products of integer weights in memory with a few rows of input.
#pragma once

#include "cpu/kernels/dots.h"
#include "cpu/kernels/integer_formats.h"
#include "cpu/kernels/sums.h"

namespace dw::cpu::inline DW_ISA {

// The scales of a few rows' blocks as floats, and room for whole vectors.
using StreamScales = std::array<float, (kMostForIntegerDots / kGroupUnit) + (2 * kLanes)>;

// A row of each of four streams.
struct FourRows {
  std::array<const char*, kBlockVectors> codes;
  const std::array<StreamScales, kBlockVectors>& all_scales;
  int64_t first_scale;
  int64_t bytes;  // of each

  [[nodiscard]] DW_INLINE const float* scales(size_t row) const {
    return all_scales[row].data() + first_scale;
  }

  DW_INLINE void prefetch_for(int64_t offset) const {
    DW_UNROLL
    for (const char* each : codes) prefetch<kIntoL2>(each, offset + kStreamAhead);
  }
};

template <size_t kInputs>
using DotSums = std::array<Block, kInputs>;

template <bool kHasDots, size_t kInputs>
DW_INLINE void add_up(Nibbles /*format*/, const FourRows& weights, const Blocks& /*blocks*/,
                      const std::array<const char*, kInputs>& inputs, DotSums<kInputs>& sums) {
  constexpr int64_t kBlocks = kLanes / Nibbles::kBlockLanes;
  const auto add = [&](int64_t vector, int64_t bytes) DW_INLINED {
    weights.prefetch_for(vector * kVectorBytes);
    DW_UNROLL
    for (size_t row = 0; row < kBlockVectors; ++row) {
      const Ints codes = read_first<Ints>(weights.codes[row] + (vector * kVectorBytes), bytes);
      const Floats scales = Nibbles::spread(weights.scales(row) + (vector * kBlocks));
      DW_UNROLL
      for (size_t input = 0; input < kInputs; ++input) {
        const auto& x = reinterpret_cast<const Nibbles::Input*>(inputs[input])[vector];
        auto sum = QuadSum<kHasDots>::from(as_vector(x.starts));
        sum.add(Nibbles::evens(codes), as_vector(x.evens));
        sum.add(Nibbles::odds(codes), as_vector(x.odds));
        sums[input][row] = xsimd::fma(xsimd::to_float(sum.total(as_vector(x.starts))),
                                      scales * as_vector(x.scales), sums[input][row]);
      }
    }
  };
  const int64_t whole = weights.bytes / kVectorBytes;
  for (int64_t vector = 0; vector < whole; ++vector) add(vector, kVectorBytes);
  if (weights.bytes % kVectorBytes != 0) add(whole, weights.bytes % kVectorBytes);
}

template <bool kHasDots, size_t kInputs>
DW_INLINE void add_up(Octets /*format*/, const FourRows& weights, const Blocks& blocks,
                      const std::array<const char*, kInputs>& inputs, DotSums<kInputs>& sums) {
  for (int64_t block = 0, column = 0; column < weights.bytes; ++block) {
    auto exact = filled<kInputs>(filled<kBlockVectors>(Ints(0)));
    const auto add = [&](int64_t count) DW_INLINED {
      weights.prefetch_for(column);
      DW_UNROLL
      for (size_t row = 0; row < kBlockVectors; ++row) {
        const Ints codes = Octets::load(weights.codes[row] + column, count);
        DW_UNROLL
        for (size_t input = 0; input < kInputs; ++input) {
          const auto x = read<Ints>(inputs[input] + Octets::kValuesAt + (2 * column));
          exact[input][row] = add_pairs<kHasDots>(exact[input][row], codes, x);
        }
      }
      column += count;
    };
    const int64_t end = lesser(column + blocks.columns, weights.bytes);
    while (column + Octets::kColumns <= end) add(Octets::kColumns);
    if (column < end) add(end - column);
    DW_UNROLL
    for (size_t i = 0; i < kInputs * kBlockVectors; ++i) {
      const size_t row = i % kBlockVectors;
      Floats& sum = sums[i / kBlockVectors][row];
      sum = xsimd::fma(xsimd::to_float(exact[i / kBlockVectors][row]),
                       Floats(weights.scales(row)[block]), sum);
    }
  }
  DW_UNROLL
  for (size_t input = 0; input < kInputs; ++input) {
    sums[input] =
        per_vector([&](size_t i) { return sums[input][i] * Floats(read<float>(inputs[input])); });
  }
}

// Prefetches the scales of the outputs from `first` up to `last`.
DW_INLINE void prefetch_scales(const Weights& weights, int64_t first, int64_t last) {
  const int64_t bytes = weights.groups_per_row * weights.scale_stride;
  for (int64_t byte = first * bytes; byte < (last * bytes) + 63; byte += 64) {
    prefetch<kIntoL1>(weights.scales, byte);
  }
}

// Computes all of a piece's dot products. Each row of weights comes from memory once.
template <class Format, bool kHasDots>
DW_FLATTEN void integer_dots(const Piece& piece, const InputRows rows) {
  constexpr bool kIsInt4 = std::is_same_v<Format, Nibbles>;
  const Weights weights = piece.weights;
  const Blocks blocks(piece, kIsInt4 ? kGroupUnit : Octets::kMostVectors * Octets::kColumns);
  const Streams streams(piece.count);
  std::array<StreamScales, kBlockVectors> scales;  // NOLINT(*-member-init)
  FourRows four{.codes = per_vector([&](size_t i) -> const char* {
                  return weights.row(piece.first + streams.starts[i]).codes;
                }),
                .all_scales = scales,
                .bytes = weights.row_bytes()};
  for (int64_t offset = -kStreamAhead; offset < 0; offset += 64) four.prefetch_for(offset);

  // Few scales at a time, so that their streams keep pace with those of the codes.
  const int64_t batch = divide_up(32, blocks.per_row);
  for (int64_t first = 0; first < streams.steps; first += batch) {
    const int64_t count = lesser(batch, streams.steps - first);
    for (const int64_t start : streams.starts) {
      const int64_t own = piece.first + start + first;
      prefetch_scales(weights, own + (first == 0 ? 0 : batch),
                      own + lesser(2 * batch, streams.steps - first));
    }
    for (size_t i = 0; i < kBlockVectors; ++i) {
      const int64_t output = piece.first + streams.starts[i] + first;
      blocks.load_scales(weights, output * blocks.per_row, count * blocks.per_row,
                         scales[i].data());
      Floats(0.0F).store_unaligned(scales[i].data() + (count * blocks.per_row));
    }
    four.first_scale = 0;
    for (int64_t step = first; step < first + count; ++step) {
      for_each_tile<kHasManyRegisters ? 3 : 2>(
          rows.count, [&]<size_t kInputs>(int64_t row) DW_INLINED {
            std::array<const char*, kInputs> inputs{};
            DotSums<kInputs> sums = filled<kInputs>(zero_block());
            for (size_t i = 0; i < kInputs; ++i)
              inputs[i] = rows.row(row + static_cast<int64_t>(i));
            add_up<kHasDots, kInputs>(Format{}, four, blocks, inputs, sums);
            DW_UNROLL
            for (size_t i = 0; i < kInputs; ++i) {
              streams.store(lane_sums(sums[i]),
                            piece.sums + ((row + static_cast<int64_t>(i)) * piece.stride) + step);
            }
          });
      four.codes = per_vector([&](size_t i) { return four.codes[i] + four.bytes; });
      four.first_scale += blocks.per_row;
    }
  }
}

}  // namespace dw::cpu::inline DW_ISA
