// Outer products in register tiles: the core of matmul and attention for many rows.
//
// One operand is copied into a panel, two vectors wide, which stays in the L1 cache. Each value of
// the other is broadcast from where it lies.
#pragma once

#include <utility>

#include "cpu/kernels/formats.h"

namespace dw::cpu::inline DW_ISA {

constexpr int64_t kPanelWidth = 2 * kLanes;
constexpr int64_t kPanelDepth = 256;

// The rows of a register tile. More than eight would fit in 32 registers, but rows at a stride of
// 4 KiB share one set of the L1 cache, which has eight ways.
constexpr size_t kTileHeight = kHasManyRegisters ? 8 : 6;

using Square = std::array<Floats, kLanes>;

// Swaps the off-diagonal blocks of kSize x kSize values in two rows of a square.
template <size_t kSize, size_t... kLane>
DW_INLINE void swap_blocks(Floats& upper, Floats& lower, std::index_sequence<kLane...> /*lanes*/) {
  using Vector = float __attribute__((vector_size(kLanes * 4)));
  const auto a = __builtin_bit_cast(Vector, upper);
  const auto b = __builtin_bit_cast(Vector, lower);
  upper = __builtin_bit_cast(
      Floats, __builtin_shufflevector(a, b, (kLane + (kLane / kSize % 2 * (kLanes - kSize)))...));
  lower = __builtin_bit_cast(
      Floats,
      __builtin_shufflevector(a, b, (kLane + kSize + (kLane / kSize % 2 * (kLanes - kSize)))...));
}

template <size_t kSize = kLanes / 2>
DW_INLINE void transpose(Square& square) {
  DW_UNROLL
  for (size_t row = 0; row < kLanes; ++row) {
    if (row / kSize % 2 != 0) continue;
    swap_blocks<kSize>(square[row], square[row + kSize], std::make_index_sequence<kLanes>{});
  }
  if constexpr (kSize > 1) transpose<kSize / 2>(square);
}

// Returns sum + a * b. With kInPairs, each lane of a and b holds two bfloat16 values instead.
template <bool kInPairs>
DW_INLINE Floats add_products(Floats a, Floats b, Floats sum) {
#ifdef __AVX512F__
  if constexpr (kInPairs) {
    // An intrinsic would need the whole file compiled for a newer processor.
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum.data) : "v"(a.data), "v"(b.data));
    return sum;
  }
#endif
  return xsimd::fma(a, b, sum);
}

// A part of a row-major matrix.
struct Patch {
  Values values;
  int64_t height;
  int64_t width;
  int64_t stride;
};

// Rows of floats, at a stride.
struct FloatRows {
  float* data;
  int64_t stride;

  [[nodiscard]] DW_INLINE float* row(int64_t index) const { return data + (index * stride); }
  [[nodiscard]] DW_INLINE FloatRows from(int64_t column) const { return {data + column, stride}; }
};

// Up to kPanelDepth x kPanelWidth values of a matmul's right operand, as floats.
class Panel {  // NOLINT(*-member-init): only what was filled is read.
 public:
  // Takes a patch as it is. Columns past its width are zeros.
  DW_INLINE void fill(const Patch& patch) {
    depth_ = patch.height;
    with_format<false>(patch.values.type, [&](auto format) {
      for (int64_t row = 0; row < patch.height; ++row) {
        const char* const start = patch.values.from(row * patch.stride).data;
        at(row) = {load(format, start, 0, patch.width), load(format, start, kLanes, patch.width)};
      }
    });
  }

  // Takes a patch's transpose. Columns past its height repeat the last.
  DW_INLINE void fill_transposed(const Patch& patch) {
    depth_ = patch.width;
    with_format<false>(patch.values.type, [&](auto format) {
      for (size_t half = 0; half < 2; ++half) fill_half(format, patch, half);
    });
  }

  // Sets `count` rows of sums to those of left * panel, or adds that to them. It calls between()
  // once for each tile, which may prefetch. Each sum is added up in order, whatever its tile.
  template <bool kInPairs = false, class Between>
  DW_INLINE void multiply(FloatRows left, int64_t count, FloatRows sums, bool adds,
                          const Between& between) const {
    int64_t row = 0;
    const auto tiles = [&]<size_t kHeight> {
      for (; row + int64_t{kHeight} <= count; row += kHeight) {
        between();
        tile<kHeight, kInPairs>({left.row(row), left.stride}, {sums.row(row), sums.stride}, adds);
      }
    };
    tiles.template operator()<kTileHeight>();
    tiles.template operator()<4>();
    tiles.template operator()<1>();
  }

 private:
  using Pair = std::array<Floats, 2>;

  DW_INLINE Pair& at(int64_t row) { return rows_[static_cast<size_t>(row)]; }

  template <class Format>
  DW_INLINE static Floats load(Format format, const char* row, int64_t column, int64_t width) {
    if (column + kLanes <= width) return Format::load_vector(row + (column * Format::bytes()));
    return column < width ? Partial{width - column}.load(format, row, column)[0] : Floats(0.0F);
  }

  template <class Format>
  DW_INLINE void fill_half(Format format, const Patch& patch, size_t half) {
    std::array<const char*, kLanes> starts{};
    for (size_t i = 0; i < kLanes; ++i) {
      const int64_t row = lesser(static_cast<int64_t>((half * kLanes) + i), patch.height - 1);
      starts[i] = patch.values.data + (row * patch.stride * Format::bytes());
    }
    const auto copy = [&](int64_t column, int64_t width) {
      Square square{};
      DW_UNROLL
      for (size_t i = 0; i < kLanes; ++i) square[i] = load(format, starts[i], column, width);
      transpose(square);
      DW_UNROLL
      for (size_t i = 0; i < kLanes; ++i) at(column + static_cast<int64_t>(i))[half] = square[i];
    };
    int64_t column = 0;
    for (; column + kLanes <= patch.width; column += kLanes) copy(column, column + kLanes);
    if (column < patch.width) copy(column, patch.width);
  }

  template <size_t kHeight, bool kInPairs>
  DW_INLINE void tile(FloatRows left, FloatRows sums, bool adds) const {
    std::array<Pair, kHeight> totals{};
    DW_UNROLL
    for (size_t row = 0; row < kHeight; ++row) {
      const auto* const from = reinterpret_cast<const char*>(sums.row(static_cast<int64_t>(row)));
      totals[row] = adds ? Pair{read<Floats>(from), read<Floats>(from + sizeof(Floats))}
                         : Pair{Floats(0.0F), Floats(0.0F)};
    }
    DW_UNROLL_BY_FOUR
    for (int64_t k = 0; k < depth_; ++k) {
      const auto [low, high] = rows_[static_cast<size_t>(k)];
      DW_UNROLL
      for (size_t row = 0; row < kHeight; ++row) {
        const Floats factor(left.row(static_cast<int64_t>(row))[k]);
        totals[row] = {add_products<kInPairs>(factor, low, totals[row][0]),
                       add_products<kInPairs>(factor, high, totals[row][1])};
      }
    }
    DW_UNROLL
    for (size_t row = 0; row < kHeight; ++row) {
      float* const to = sums.row(static_cast<int64_t>(row));
      totals[row][0].store_unaligned(to);
      totals[row][1].store_unaligned(to + kLanes);
    }
  }

  alignas(64) std::array<Pair, kPanelDepth> rows_;
  int64_t depth_;
};

}  // namespace dw::cpu::inline DW_ISA
