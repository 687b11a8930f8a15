// SIMD multiply-adds of small integers, with and without the instructions for dot products.
//
// Those are VNNI on x86-64, and dotprod on Arm. They are written in assembly, since an intrinsic
// would need the whole file compiled for a newer processor.
#pragma once

#include "cpu/kernels/formats.h"

namespace dw::cpu::inline DW_ISA {

using Ints = xsimd::batch<int32_t, DW_XSIMD_ARCH>;
using Shorts = xsimd::batch<int16_t, DW_XSIMD_ARCH>;

constexpr int64_t kVectorBytes = sizeof(Ints);

DW_INLINE Shorts as_shorts(Ints lanes) { return xsimd::bitwise_cast<int16_t>(lanes); }
DW_INLINE Ints as_ints(Shorts lanes) { return xsimd::bitwise_cast<int32_t>(lanes); }

// Multiplies 16-bit values, and adds each two neighbouring products into a lane.
DW_INLINE Ints pair_products(Shorts a, Shorts b) {
#if defined(__AVX512BW__)
  return _mm512_madd_epi16(a, b);
#elif defined(__AVX2__)
  return _mm256_madd_epi16(a, b);
#elif defined(__x86_64__)
  return _mm_madd_epi16(a, b);
#else
  return vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
#endif
}

// Multiplies bytes under 16 by signed bytes, and adds each two neighbouring products into 16 bits.
DW_INLINE Shorts byte_pair_products(Ints small, Ints b) {
#if defined(__AVX512BW__)
  return _mm512_maddubs_epi16(small, b);
#elif defined(__AVX2__)
  return _mm256_maddubs_epi16(small, b);
#elif defined(__x86_64__)
  const Shorts x = as_shorts(small);
  const Shorts y = as_shorts(b);
  return ((x & Shorts(0xff)) * ((y << 8) >> 8)) + ((x >> 8) * (y >> 8));
#else
  const int8x16_t x = vreinterpretq_s8_s32(small);
  const int8x16_t y = vreinterpretq_s8_s32(b);
  return vpaddq_s16(vmull_s8(vget_low_s8(x), vget_low_s8(y)), vmull_high_s8(x, y));
#endif
}

// Returns sum + pair_products(a, b).
template <bool kHasDots>
DW_INLINE Ints add_pairs(Ints sum, Ints a, Ints b) {
  if constexpr (kHasDots && kThisIsa != Isa::kNeon) {
#if defined(__AVX512BW__)
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sum.data) : "v"(a.data), "v"(b.data));
#elif defined(__AVX2__)
    __asm__("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum.data) : "x"(a.data), "x"(b.data));
#endif
    return sum;
  }
  return sum + pair_products(as_shorts(a), as_shorts(b));
}

// A sum in each lane of up to eight dot products of four bytes under 16 with four signed bytes.
template <bool kHasDots>
struct QuadSum {
  Ints lanes;  // With no dot products, two 16-bit sums in each, which lack the start.

  DW_INLINE static QuadSum from(Ints start) { return {kHasDots ? start : Ints(0)}; }

  DW_INLINE void add(Ints small, Ints b) {
    if constexpr (kHasDots) {
#if defined(__AVX512BW__)
      __asm__("vpdpbusd %2, %1, %0" : "+v"(lanes.data) : "v"(small.data), "v"(b.data));
#elif defined(__AVX2__)
      __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(lanes.data) : "x"(small.data), "x"(b.data));
#elif defined(__aarch64__)
      __asm__(".arch_extension dotprod\nsdot %0.4s, %1.16b, %2.16b"
              : "+w"(lanes.data)
              : "w"(small.data), "w"(b.data));
#endif
    } else {
      lanes = as_ints(as_shorts(lanes) + byte_pair_products(small, b));
    }
  }

  [[nodiscard]] DW_INLINE Ints total(Ints start) const {
    return kHasDots ? lanes : start + pair_products(as_shorts(lanes), Shorts(1));
  }
};

// Loads the first `bytes` bytes of a vector, and zeros for the rest.
template <class Vector>
DW_INLINE Vector read_first(const char* from, int64_t bytes) {
  if (bytes >= int64_t{sizeof(Vector)}) return read<Vector>(from);
#if defined(__AVX512BW__)
  const __m512i loaded = _mm512_maskz_loadu_epi8((uint64_t{1} << bytes) - 1, from);
  return read<Vector>(reinterpret_cast<const char*>(&loaded));
#else
  std::array<char, sizeof(Vector)> padded{};
  std::memcpy(padded.data(), from, static_cast<size_t>(bytes));
  return read<Vector>(padded.data());
#endif
}

}  // namespace dw::cpu::inline DW_ISA
