// Dot products of integer weights in memory with a few rows of input.
#pragma once

#include "cpu/kernels/dots.h"
#include "cpu/kernels/integer_formats.h"
#include "cpu/kernels/sums.h"

namespace dw::cpu::inline DW_ISA {

// Four neighbouring rows of weights. Rows past the end repeat the last.
struct FourRows {
  std::array<const char*, kBlockVectors> codes;
  std::array<const float*, kBlockVectors> scales;  // of their blocks
  int64_t bytes;                                   // of each

  // Reading four rows side by side defeats the hardware prefetcher. So for each vector that a row
  // reads, this fetches four of the one stream that all rows make.
  template <int64_t kRead>
  DW_INLINE void prefetch_for(int64_t offset) const {
    DW_UNROLL
    for (int64_t line = 0; line < 4 * kRead; line += 64) {
      prefetch<kIntoL1>(codes[0], (4 * (offset + bytes)) + kStreamAhead + line);
    }
  }
};

template <size_t kInputs>
using DotSums = std::array<Block, kInputs>;

template <bool kHasDots, size_t kInputs>
DW_INLINE void add_up(Nibbles /*format*/, const FourRows& weights, const Blocks& /*blocks*/,
                      const std::array<const char*, kInputs>& inputs, DotSums<kInputs>& sums) {
  constexpr int64_t kBlocks = kLanes / Nibbles::kBlockLanes;
  const auto add = [&](int64_t vector, int64_t bytes) {
    weights.prefetch_for<kVectorBytes>(vector * kVectorBytes);
    DW_UNROLL
    for (size_t row = 0; row < kBlockVectors; ++row) {
      const Ints codes = read_first<Ints>(weights.codes[row] + (vector * kVectorBytes), bytes);
      const float* const own = weights.scales[row] + (vector * kBlocks);
      const Floats scales = [&]<size_t... kLane>(std::index_sequence<kLane...>) {
        using Vector = float __attribute__((vector_size(kVectorBytes)));
        using Four = float __attribute__((vector_size(16)));
        const auto four = read<Four>(reinterpret_cast<const char*>(own));
        const Vector spread = __builtin_shufflevector(four, four, (kLane / Nibbles::kBlockLanes)...);
        return __builtin_bit_cast(Floats, spread);
      }(std::make_index_sequence<kLanes>{});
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
    std::array<std::array<Ints, kBlockVectors>, kInputs> exact{};
    for (auto& each : exact) each.fill(Ints(0));
    const auto add = [&](int64_t count) {
      weights.prefetch_for<Octets::kColumns>(column);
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
                       Floats(weights.scales[row][block]), sum);
    }
  }
  DW_UNROLL
  for (size_t input = 0; input < kInputs; ++input) {
    for (Floats& sum : sums[input]) sum *= Floats(read<float>(inputs[input]));
  }
}

// Computes all of a piece's dot products. Each row of weights comes from memory once.
template <class Format, bool kHasDots>
DW_FLATTEN void integer_dots(const Piece& piece, const InputRows& rows) {
  constexpr int64_t kMostScales = 4 * kMostForIntegerDots / kGroupUnit;
  constexpr bool kIsInt4 = std::is_same_v<Format, Nibbles>;
  const Weights weights = piece.weights;
  const Blocks blocks(weights, kIsInt4 ? kGroupUnit : Octets::kMostVectors * Octets::kColumns);
  // Few scales at a time, so that their stream keeps pace with that of the codes.
  const int64_t batch = 4 * divide_up(kLanes, blocks.per_row);
  std::array<float, kMostScales + (2 * kLanes)> scales;  // NOLINT(*-member-init)
  for (int64_t first = 0; first < piece.count; first += batch) {
    const int64_t count = lesser(batch, piece.count - first);
    const int64_t start = piece.first + first;
    const int64_t scale_bytes = weights.groups_per_row * weights.scale_stride;
    for (int64_t line = 0; line < count * scale_bytes; line += 64) {
      prefetch<kIntoL1>(weights.scales, ((start + (2 * batch)) * scale_bytes) + 512 + line);
    }
    blocks.load_scales(weights, start * blocks.per_row, count * blocks.per_row, scales.data());
    Floats(0.0F).store_unaligned(scales.data() + (count * blocks.per_row));
    for (int64_t output = 0; output < count; output += 4) {
      const auto own = [&](size_t i) { return lesser(output + static_cast<int64_t>(i), count - 1); };
      const FourRows four{
          .codes = per_vector([&](size_t i) -> const char* {
            return weights.codes + ((start + own(i)) * weights.row_bytes());
          }),
          .scales = per_vector(
              [&](size_t i) -> const float* { return scales.data() + (own(i) * blocks.per_row); }),
          .bytes = weights.row_bytes()};
      for_each_tile<kHasManyRegisters ? 3 : 2>(rows.count, [&]<size_t kInputs>(int64_t row) {
        std::array<const char*, kInputs> inputs{};
        DotSums<kInputs> sums{};
        for (size_t i = 0; i < kInputs; ++i) inputs[i] = rows.row(row + static_cast<int64_t>(i));
        sums.fill(zero_block());
        add_up<kHasDots, kInputs>(Format{}, four, blocks, inputs, sums);
        store_lane_sums(sums, piece.sums + (row * piece.stride) + first + output, piece.stride);
      });
    }
  }
}

}  // namespace dw::cpu::inline DW_ISA
