// Dot products of rows in memory with a few vectors of floats: the core of matmul and attention.
#pragma once

#include <atomic>

#include "core/sizes.h"
#include "cpu/kernels/formats.h"

namespace dw::cpu::inline DW_ISA {

// A row-major matrix, read as four streams that each cover a quarter of its rows. A core fetches
// that a fifth faster than one stream or than neighbouring rows.
struct Rows {
  const char* data;
  int64_t count;
  int64_t width;

  [[nodiscard]] DW_INLINE int64_t steps() const { return divide_up(count, kBlockVectors); }

  // Returns the row that a stream reads at a step. It may be up to three past the last row.
  [[nodiscard]] DW_INLINE int64_t index(size_t stream, int64_t step) const {
    return (static_cast<int64_t>(stream) * steps()) + step;
  }

  // Calls use(column, load) across one step's four rows, where load(stream) gives a vector.
  // Rows past the end repeat the last, and columns past the end are zeros.
  template <class Format, bool kPrefetches = false, class Use>
  DW_INLINE void read_step(int64_t step, const Use& use) const {
    const auto rows = per_vector([&](size_t stream) {
      return data + (lesser(index(stream, step), count - 1) * width * Format::bytes());
    });
    int64_t column = 0;
    for (; column + kLanes <= width; column += kLanes) {
      use(column, [&](size_t i) {
        if constexpr (kPrefetches) prefetch<kIntoL2>(rows[i], (column * Format::bytes()) + 2048);
        return Format::load_vector(rows[i] + (column * Format::bytes()));
      });
    }
    if (column == width) return;
    const Block ends = per_vector(
        [&](size_t i) { return Partial{width - column}.load(Format{}, rows[i], column)[0]; });
    use(column, [&](size_t i) { return ends[i]; });
  }
};

// A job for dot_all(): the dot product of every row with every input.
struct Dots {
  Rows rows;
  const float* inputs;  // each is padded with zeros to a whole vector
  int64_t input_count;
  int64_t input_stride;
  float* sums;  // [input_count, sum_stride], with room for a multiple of four rows
  int64_t sum_stride;
};

// Returns each vector's horizontal sum. Four together need far fewer shuffles than one by one.
DW_INLINE std::array<float, kBlockVectors> lane_sums(const Block& block) {
  using Four = float __attribute__((vector_size(16)));
  const auto [a, b, c, d] = block;
  const Floats ab = xsimd::zip_lo(a, b) + xsimd::zip_hi(a, b);
  const Floats cd = xsimd::zip_lo(c, d) + xsimd::zip_hi(c, d);
  const Floats acbd = xsimd::zip_lo(ab, cd) + xsimd::zip_hi(ab, cd);
  Four sums{};
  for (const Four each : __builtin_bit_cast(std::array<Four, kLanes / 4>, acbd)) sums += each;
  return {sums[0], sums[2], sums[1], sums[3]};
}

// Covers the rows from `first` up to `count` with register tiles of at most kMost rows, and calls
// tile<its height>(its first row) for each.
template <size_t kMost, class Tile>
DW_INLINE void for_each_tile(int64_t count, const Tile& tile, int64_t first = 0) {
  for (; first + int64_t{kMost} <= count; first += kMost) tile.template operator()<kMost>(first);
  if constexpr (kMost > 1) for_each_tile<(kMost > 4 ? kMost / 2 : kMost - 1)>(count, tile, first);
}

// The most inputs in a register tile. Twelve sums and their operands fill sixteen registers, and
// twice as many fill thirty-two.
constexpr size_t kMostInputs = kThisIsa == Isa::kAvx512 ? 6 : 3;

// Computes the dot products of one step's four rows with kInputs inputs. Each sum is added up in
// the same order, whichever tile it falls in.
template <class Format, size_t kInputs>
DW_INLINE void dot_tile(const Dots& dots, int64_t step, int64_t first_input) {
  const float* const inputs = dots.inputs + (first_input * dots.input_stride);
  std::array<Block, kInputs> sums{};
  for (Block& each : sums) each = zero_block();
  // Arithmetic leaves the processor less room to load ahead. One input in float32 has too little
  // for that, and a tile of many inputs mostly finds its rows in cache.
  constexpr bool kPrefetches = kInputs <= 4 && (kInputs > 1 || Format::bytes() < 4);
  dots.rows.read_step<Format, kPrefetches>(step, [&](int64_t column, const auto& load) {
    const auto input_at = [&](size_t input) {
      return Floats::load_unaligned(inputs + (static_cast<int64_t>(input) * dots.input_stride) +
                                    column);
    };
    // With sixteen registers, holding a third input would spill a sum, so each stream reloads it.
    constexpr size_t kHeld = kInputs == 3 && kMostInputs == 3 ? 2 : kInputs;
    std::array<Floats, kHeld> held{};
    DW_UNROLL
    for (size_t input = 0; input < kHeld; ++input) held[input] = input_at(input);
    DW_UNROLL
    for (size_t stream = 0; stream < kBlockVectors; ++stream) {
      if constexpr (kHeld < kInputs) std::atomic_signal_fence(std::memory_order_seq_cst);
      const Floats weights = load(stream);
      DW_UNROLL
      for (size_t input = 0; input < kInputs; ++input) {
        const Floats x = input < kHeld ? held[input] : input_at(input);
        sums[input][stream] = xsimd::fma(weights, x, sums[input][stream]);
      }
    }
  });
  DW_UNROLL
  for (size_t input = 0; input < kInputs; ++input) {
    float* to = dots.sums + ((first_input + static_cast<int64_t>(input)) * dots.sum_stride);
    const auto totals = lane_sums(sums[input]);
    DW_UNROLL
    for (size_t stream = 0; stream < kBlockVectors; ++stream) {
      to[dots.rows.index(stream, step)] = totals[stream];
    }
  }
}

// Computes all the dot products. Each row comes from memory once: later inputs find it in cache.
template <class Format>
DW_FLATTEN void dot_all(const Dots dots) {
  for (int64_t step = 0; step < dots.rows.steps(); ++step) {
    for_each_tile<kMostInputs>(dots.input_count, [&]<size_t kInputs>(int64_t input) DW_INLINED {
      dot_tile<Format, kInputs>(dots, step, input);
    });
  }
}

DW_INLINE void dot_all(Dtype type, const Dots& dots) {
  with_format<false>(type, [&](auto format) { dot_all<decltype(format)>(dots); });
}

}  // namespace dw::cpu::inline DW_ISA
