// The SIMD vector types of the instruction set that this file is being compiled for.
//
// Each .cpp file in this folder is compiled once for each set. The linker keeps one copy of an
// inline function, so all that these files define is private to them or names the set.
#pragma once

#include <xsimd/xsimd.hpp>

#include "cpu/isa.h"
#include "math/half.h"

#if defined(__AVX512BW__)
#define DW_ISA kAvx512
#define DW_XSIMD_ARCH xsimd::avx512bw
#elif defined(__AVX2__)
#define DW_ISA kAvx2
#define DW_XSIMD_ARCH xsimd::fma3<xsimd::avx2>
#elif defined(__x86_64__)
#define DW_ISA kSse2
#define DW_XSIMD_ARCH xsimd::sse2
#else
#define DW_ISA kNeon
#define DW_XSIMD_ARCH xsimd::neon64
#endif

// Turns off auto-vectorization, for a loop over an optional array. Clang would turn its null test
// into the mask of a vector load, and such a load from no memory takes hundreds of cycles.
#ifdef __clang__
#define DW_ONE_BY_ONE _Pragma("clang loop vectorize(disable)")
#else
#define DW_ONE_BY_ONE
#endif

// DW_INLINE for a lambda. One that is called would keep the sums that it captures in memory.
#ifdef __SANITIZE_ADDRESS__
#define DW_INLINED
#else
#define DW_INLINED __attribute__((always_inline))
#endif

namespace dw::cpu::inline DW_ISA {

constexpr Isa kThisIsa = Isa::DW_ISA;

using Floats = xsimd::batch<float, DW_XSIMD_ARCH>;
using Bits = xsimd::batch<uint32_t, DW_XSIMD_ARCH>;

constexpr int64_t kLanes = Floats::size;

// Whether there are 32 vector registers, and not 16.
constexpr bool kHasManyRegisters = kThisIsa == Isa::kAvx512 || kThisIsa == Isa::kNeon;

}  // namespace dw::cpu::inline DW_ISA

template <>
struct dw::Lanes<dw::cpu::Floats> {
  using Floats = cpu::Floats;
  using Bits = cpu::Bits;

  DW_INLINE static Bits bits(Floats value) { return xsimd::bitwise_cast<uint32_t>(value); }
  DW_INLINE static Floats from_bits(Bits bits) { return xsimd::bitwise_cast<float>(bits); }

  // Reinterprets lanes as signed, since SSE2 and AVX2 have no unsigned comparison.
  DW_INLINE static auto as_signed(Bits value) { return xsimd::bitwise_cast<int32_t>(value); }

  DW_INLINE static Bits below(Bits a, Bits b, Bits then, Bits otherwise) {
    return xsimd::bitwise_cast<uint32_t>(
        xsimd::select(as_signed(a) < as_signed(b), as_signed(then), as_signed(otherwise)));
  }
  DW_INLINE static Bits least(Bits a, Bits b) {
    return xsimd::bitwise_cast<uint32_t>(xsimd::min(as_signed(a), as_signed(b)));
  }
  DW_INLINE static Bits most(Bits a, Bits b) {
    return xsimd::bitwise_cast<uint32_t>(xsimd::max(as_signed(a), as_signed(b)));
  }
};
