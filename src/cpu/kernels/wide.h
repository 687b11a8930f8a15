// Wide, a block of four vectors that the rules in math/ treat as one value, and helpers for rows.
// A rule's branches then run once for a block, and so cost a quarter as much.
#pragma once

#include <functional>

#include "cpu/kernels/formats.h"

namespace dw::cpu::inline DW_ISA {

template <class Vector>
struct WideOf {
  std::array<Vector, kBlockVectors> vectors;

  WideOf() = default;
  // NOLINTBEGIN(*-explicit-constructor): the rules mix single floats with their own type.
  DW_INLINE WideOf(const std::array<Vector, kBlockVectors>& given) : vectors(given) {}
  DW_INLINE WideOf(typename Vector::value_type value)
      : vectors(per_vector([&](size_t) { return Vector(value); })) {}
  // NOLINTEND(*-explicit-constructor)

  template <class Map, class... Others>
  [[nodiscard]] DW_INLINE auto map(const Map& each, const Others&... others) const {
    const auto mapped =
        per_vector([&](size_t i) { return each(vectors[i], others.vectors[i]...); });
    return WideOf<typename decltype(mapped)::value_type>(mapped);
  }

  DW_INLINE friend WideOf operator+(WideOf a, WideOf b) { return a.map(std::plus{}, b); }
  DW_INLINE friend WideOf operator-(WideOf a, WideOf b) { return a.map(std::minus{}, b); }
  DW_INLINE friend WideOf operator*(WideOf a, WideOf b) { return a.map(std::multiplies{}, b); }
  DW_INLINE friend WideOf operator/(WideOf a, WideOf b) { return a.map(std::divides{}, b); }
  DW_INLINE friend WideOf operator^(WideOf a, WideOf b) { return a.map(std::bit_xor{}, b); }
  DW_INLINE WideOf operator-() const { return map(std::negate{}); }
  DW_INLINE WideOf operator>>(int bits) const {
    return map([&](Vector x) { return x >> bits; });
  }
};

using Wide = WideOf<Floats>;
using WideBits = WideOf<Bits>;

DW_INLINE Wide fma(Wide a, Wide b, Wide c) {
  return a.map([](Floats x, Floats y, Floats z) { return xsimd::fma(x, y, z); }, b, c);
}

DW_INLINE Wide exp(Wide values) {
  return values.map([](Floats x) { return xsimd::exp(x); });
}

DW_INLINE WideBits columns_from(int64_t first) {
  return per_vector([&](size_t i) { return columns_of(first, i); });
}

}  // namespace dw::cpu::inline DW_ISA

template <>
struct dw::Lanes<dw::cpu::Wide> {
  using Bits = cpu::WideBits;
  using One = Lanes<cpu::Floats>;

  DW_INLINE static Bits bits(cpu::Wide values) { return values.map(One::bits); }
  DW_INLINE static cpu::Wide from_bits(Bits bits) { return bits.map(One::from_bits); }
  DW_INLINE static Bits below(Bits a, Bits b, Bits then, Bits otherwise) {
    return a.map(One::below, b, then, otherwise);
  }
};

namespace dw::cpu::inline DW_ISA {

// The prefetch distance for rows, in bytes. Each pass over a row starts on another array, which the
// hardware prefetcher does not foresee.
constexpr int64_t kRowAhead = 4096;

DW_INLINE Wide load_row(auto format, const char* array, int64_t index, auto extent) {
  prefetch_ahead<kRowAhead>(format, array, index);
  return extent.load(format, array, index);
}

DW_INLINE void store_row(auto format, char* array, int64_t index, auto extent, Wide values) {
  prefetch_ahead<kRowAhead>(format, array, index);
  extent.store(format, array, index, values.vectors);
}

// Returns `values` with `filler` in the lanes past the end.
DW_INLINE Wide padded(Wide values, Whole /*extent*/, float /*filler*/) { return values; }

DW_INLINE Wide padded(Wide values, Partial extent, float filler) {
  using L = Lanes<Wide>;
  const auto count = static_cast<uint32_t>(extent.count);
  return L::from_bits(L::below(columns_from(0), count, L::bits(values), L::bits(filler)));
}

// Adds up value(index, extent) over the blocks of a row.
template <class Value>
DW_INLINE float sum_blocks(int64_t width, const Value& value) {
  Wide sums = 0;
  for_each_block(width, [&](int64_t index, auto extent) {
    sums = sums + padded(value(index, extent), extent, 0);
  });
  const auto& [a, b, c, d] = sums.vectors;
  return xsimd::reduce_add((a + b) + (c + d));
}

// A cache, as floats, of the start of a row that is read more than once.
class KeptRow {  // NOLINT(*-member-init): only what was filled is read.
 public:
  // Caches the row's first kMost values, and returns a function like `value` that reads them. The
  // rest of the row comes from value(index, extent) each time.
  template <class Value>
  DW_INLINE auto keep(int64_t width, Value value) {
    const int64_t kept = lesser(width, kMost);
    for_each_block(kept, [&](int64_t index, auto extent) { at(index) = value(index, extent); });
    return [this, kept, value](int64_t index, auto extent) {
      return index < kept ? at(index) : value(index, extent);
    };
  }

 private:
  static constexpr int64_t kMost = 4096;

  DW_INLINE Wide& at(int64_t index) { return blocks_[static_cast<size_t>(index) / kBlockSize]; }

  std::array<Wide, kMost / kBlockSize> blocks_;
};

}  // namespace dw::cpu::inline DW_ISA
