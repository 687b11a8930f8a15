// Minifloats: DeepSpeed's FP4, FP6, FP8 and FP12 formats. They have no infinity and no NaN.
//
// F is float or a vector of floats, and U the unsigned type of the same shape.
#pragma once

#include "math/noise.h"
#include "math/values.h"

namespace dw {

constexpr uint32_t kSignBit = 0x80000000U;
constexpr uint32_t kInfinityBits = 0x7f800000U;
constexpr uint32_t kNanBits = 0x7fc00000U;

// Returns abs(value) as bits. Their maximum over an array is infinity or NaN if any value is.
template <class F, class U = typename Lanes<F>::Bits>
DW_INLINE U magnitude_bits(F value) {
  return Lanes<F>::bits(value) & U(~kSignBit);
}

// The scale of one group, in both directions.
struct GroupScale {
  float factor;  // multiplies the values when they are quantized
  float scale;   // is stored, and multiplies them when they are dequantized
};

// A minifloat format, with its encoder and decoder.
struct Minifloat {
  int32_t exponent_bits;
  int32_t mantissa_bits;
  // If set, an exponent of 0 means zero or a subnormal number. Otherwise it is a normal exponent.
  bool has_zero;

  [[nodiscard]] DW_INLINE int32_t bits() const { return 1 + exponent_bits + mantissa_bits; }
  [[nodiscard]] DW_INLINE int32_t dropped_bits() const { return 23 - mantissa_bits; }

  // Returns the float32 bits of code 0, read as a normal number. Each later code adds
  // 2^dropped_bits to them.
  [[nodiscard]] DW_INLINE uint32_t lowest_bits() const {
    return (128U - (1U << (exponent_bits - 1))) << 23;
  }

  [[nodiscard]] DW_INLINE uint32_t highest_bits() const {
    return lowest_bits() + (((1U << (bits() - 1)) - 1) << dropped_bits());
  }

  // Returns the scale that maps a group's largest magnitude to the format's largest value.
  [[nodiscard]] DW_INLINE GroupScale scale_for(uint32_t largest_bits) const {
    using L = Lanes<float>;
    if (largest_bits >= kInfinityBits) return {.factor = 0, .scale = L::from_bits(kNanBits)};
    if (largest_bits == 0) return {.factor = 0, .scale = 0};
    const float largest = L::from_bits(largest_bits);
    const float highest = L::from_bits(highest_bits());
    // Beyond these bounds the factor would overflow.
    return {.factor = lesser(highest / largest, 0x1p126F),
            .scale = greater(largest / highest, 0x1p-126F)};
  }

  // Returns the code of value * factor, rounded by an offset from Rounding::offset().
  // Subnormal numbers are squeezed into the lowest binade, and then round like all others.
  template <class F, class U = typename Lanes<F>::Bits>
  [[nodiscard]] DW_INLINE U encode(F value, float factor, U offset) const {
    using L = Lanes<F>;
    const F size = L::from_bits(magnitude_bits(value * F(factor)));
    const F squeezed = fma(size, F(has_zero ? 0.5F : 0.0F), L::from_bits(U(lowest_bits())));
    const U clipped = L::least(L::most(L::bits(size), L::bits(squeezed)), U(highest_bits()));
    const U steps = clipped + ((offset >> (32 - dropped_bits())) - U(lowest_bits()));
    return (steps >> dropped_bits()) | ((L::bits(value) & U(kSignBit)) >> (32 - bits()));
  }

  // Returns a code's value, before its group's scale. Bits above the code are ignored.
  template <class F, class U = typename Lanes<F>::Bits>
  [[nodiscard]] DW_INLINE F decode(U code) const {
    using L = Lanes<F>;
    const U normal = ((code << (33 - bits())) >> (9 - exponent_bits)) + U(lowest_bits());
    const float excess = has_zero ? -2 * Lanes<float>::from_bits(lowest_bits()) : 0.0F;
    const F stretched = fma(L::from_bits(normal), F(2.0F), F(excess));
    return L::from_bits(L::least(normal, L::bits(stretched)) |
                        ((code << (32 - bits())) & U(kSignBit)));
  }

  // FP8 E4M3, the usual format, has a fast path through float16, which hardware converts.
  [[nodiscard]] DW_INLINE bool is_e4m3() const { return exponent_bits == 4 && mantissa_bits == 3; }
  [[nodiscard]] DW_INLINE float e4m3_gain() const { return has_zero ? 256.0F : 1.0F; }

  // Converts pairs of E4M3 codes to float16s, each of which is its code's value / e4m3_gain().
  // Each 16-bit half of `pair` holds a code, with its sign extended by at least one bit.
  template <class U>
  [[nodiscard]] DW_INLINE U e4m3_as_float16(U pair) const {
    return ((pair << 7) & U(0xbf80bf80U)) + U(has_zero ? 0U : 0x20002000U);
  }
};

// A quad is four codes, which fill a whole number of bytes in every format.
constexpr int kQuad = 4;

// Packs four codes, given in 16 bits each, into 4 * `bits` bits.
DW_INLINE uint64_t pack_quad(uint64_t codes, int32_t bits) {
  constexpr uint64_t kEven = 0x0000ffff0000ffffU;
  const uint64_t pairs = (codes & kEven) | (((codes >> 16) & kEven) << bits);
  return (pairs & 0xffffffffU) | ((pairs >> 32) << (2 * bits));
}

// Spreads four packed codes to 16 bits each. It leaves other codes' bits above each one.
DW_INLINE uint64_t unpack_quad(uint64_t packed, int32_t bits) {
  constexpr uint64_t kEven = 0x0000ffff0000ffffU;
  const uint64_t pairs = (packed & 0xffffffffU) | ((packed >> (2 * bits)) << 32);
  return (pairs & kEven) | (((pairs >> bits) & kEven) << 16);
}

}  // namespace dw
