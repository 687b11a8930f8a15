// Integer types and macros for code that the CPU and CUDA share. NVRTC has no standard library.
#pragma once

#ifdef __CUDACC_RTC__
#define DW_INLINE __device__ __forceinline__
#define DW_UNROLL _Pragma("unroll")
#define DW_UNROLL_BY_FOUR _Pragma("unroll 4")
#define DW_ROLLED _Pragma("unroll 1")
namespace dw {
using int8_t = signed char;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned int;
using int32_t = int;
using int64_t = long long;
using uint64_t = unsigned long long;
}  // namespace dw
#else
#include <cstdint>
#define DW_UNROLL _Pragma("GCC unroll 32")
#define DW_UNROLL_BY_FOUR _Pragma("GCC unroll 4")
#define DW_ROLLED _Pragma("GCC unroll 1")
#ifdef __SANITIZE_ADDRESS__  // Instrumented, the inlined kernels take many minutes to compile.
#define DW_INLINE inline
#define DW_FLATTEN
#else
// Inlining is forced, since the linker could otherwise give baseline code a copy compiled for AVX.
#define DW_INLINE [[gnu::always_inline]] inline
#define DW_FLATTEN [[gnu::flatten]]
#endif
namespace dw {
using std::int32_t;
using std::int64_t;
using std::int8_t;
using std::uint16_t;
using std::uint32_t;
using std::uint64_t;
using std::uint8_t;
}  // namespace dw
#endif
