// float16 and bfloat16 conversions in integer arithmetic, for hardware with no instruction for
// them.
//
// F is float or a vector of floats, and U the unsigned type of the same shape, with a 16-bit code
// in the low half of each lane. Narrowing rounds to nearest, ties to even, and keeps NaN a NaN.
#pragma once

#include "core/portable.h"

namespace dw {

// Bit operations on the lanes of F. Each back end specializes this with Bits, bits() and
// from_bits(), and for values under 2^31 with least(), most() and below(a, b, then, otherwise).
template <class F>
struct Lanes;

template <class F, class U = typename Lanes<F>::Bits>
DW_INLINE F widen_bfloat16(U code) {
  return Lanes<F>::from_bits(code << 16);
}

// Rounds to bfloat16 with no test for NaN, so it may turn a NaN that has low bits into a number.
template <class F, class U = typename Lanes<F>::Bits>
DW_INLINE U round_bfloat16(F value) {
  const U bits = Lanes<F>::bits(value);
  return (bits + U(0x7fffU) + ((bits >> 16) & U(1U))) >> 16;
}

template <class F, class U = typename Lanes<F>::Bits>
DW_INLINE U narrow_bfloat16(F value) {
  const U magnitude = Lanes<F>::bits(value) & U(0x7fffffffU);
  return Lanes<F>::below(U(0x7f800000U), magnitude, U(0x7fc0U), round_bfloat16(value));
}

// Adds `fraction` / 2^16 of a bfloat16 step to the magnitude, and truncates. With a random fraction
// that is stochastic rounding. The result is still a float.
template <class F, class U>
DW_INLINE F truncate_to_bfloat16(F value, U fraction) {
  const U bits = Lanes<F>::bits(value);
  const U cut = (bits + fraction) & U(0xffff0000U);
  return Lanes<F>::from_bits(Lanes<F>::below(U(0x7f800000U), bits & U(0x7fffffffU), bits, cut));
}

template <class F, class U = typename Lanes<F>::Bits>
DW_INLINE F widen_float16(U code) {
  using L = Lanes<F>;
  const U magnitude = code & U(0x7fffU);
  const U normal = (magnitude << 13) + U(112U << 23);
  const U special = (magnitude << 13) | U(0x7f800000U);
  // One unit in the last place of 0.5 is 2^-24, the step between subnormal codes.
  const U subnormal = L::bits(L::from_bits(magnitude | U(0x3f000000U)) - F(0.5F));
  const U finite = L::below(magnitude, U(0x0400U), subnormal, normal);
  return L::from_bits(L::below(magnitude, U(0x7c00U), finite, special) |
                      ((code & U(0x8000U)) << 16));
}

template <class F, class U = typename Lanes<F>::Bits>
DW_INLINE U narrow_float16(F value) {
  using L = Lanes<F>;
  const U bits = L::bits(value);
  const U magnitude = bits & U(0x7fffffffU);
  const U normal = (magnitude - U(112U << 23) + U(0xfffU) + ((magnitude >> 13) & U(1U))) >> 13;
  const U subnormal = L::bits(L::from_bits(magnitude) + F(0.5F)) - U(0x3f000000U);
  const U finite = L::below(magnitude, U(113U << 23), subnormal, normal);
  const U special = L::below(U(0x7f800000U), magnitude, U(0x7e00U), U(0x7c00U));
  return L::below(magnitude, U(143U << 23), finite, special) | ((bits >> 16) & U(0x8000U));
}

}  // namespace dw
