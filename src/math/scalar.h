// Math functions and bit operations on a single float, with the names that vectors use too.
#pragma once

#include "core/portable.h"
#include "math/half.h"

namespace dw {

#ifdef __CUDACC_RTC__
DW_INLINE float fma(float a, float b, float c) { return fmaf(a, b, c); }
DW_INLINE float sqrt(float value) { return sqrtf(value); }
DW_INLINE float exp(float value) { return expf(value); }
DW_INLINE float erf(float value) { return erff(value); }
#else
DW_INLINE float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
DW_INLINE float sqrt(float value) { return __builtin_sqrtf(value); }
DW_INLINE float exp(float value) { return __builtin_expf(value); }
DW_INLINE float erf(float value) { return __builtin_erff(value); }
#endif

template <class T>
DW_INLINE T select(bool condition, T then, T otherwise) {
  return condition ? then : otherwise;
}

// lesser() and greater() are min and max. Both return `a` if either argument is NaN.
template <class T>
DW_INLINE T lesser(T a, T b) {
  return select(b < a, b, a);
}

template <class T>
DW_INLINE T greater(T a, T b) {
  return select(b > a, b, a);
}

template <>
struct Lanes<float> {
  using Bits = uint32_t;

#ifdef __CUDACC_RTC__
  DW_INLINE static Bits bits(float value) { return __float_as_uint(value); }
  DW_INLINE static float from_bits(Bits bits) { return __uint_as_float(bits); }
#else
  DW_INLINE static Bits bits(float value) { return __builtin_bit_cast(Bits, value); }
  DW_INLINE static float from_bits(Bits bits) { return __builtin_bit_cast(float, bits); }
#endif
  DW_INLINE static Bits below(Bits a, Bits b, Bits then, Bits otherwise) {
    return select(a < b, then, otherwise);
  }
  DW_INLINE static Bits least(Bits a, Bits b) { return lesser(a, b); }
  DW_INLINE static Bits most(Bits a, Bits b) { return greater(a, b); }
};

}  // namespace dw
