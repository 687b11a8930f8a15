// What every kernel builds on.
#pragma once

#include "core/dtype.h"
#include "cuda/kernels/shape.h"
#include "math/scalar.h"

// Defines a kernel. Each takes one struct, whose size the driver then checks at every launch.
#ifndef DW_KERNEL
#define DW_KERNEL(name, Arguments) \
  extern "C" __global__ void __launch_bounds__(dw::cuda::kThreads) name(const Arguments arguments)
#endif

namespace dw::cuda {

// float16 has instructions on every card. bfloat16 has none before 8.0, and hardly needs them.
DW_INLINE float widen(uint32_t code, Dtype type) {
  if (type == Dtype::kBfloat16) return widen_bfloat16<float>(code);
#ifdef __CUDA_ARCH__
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<uint16_t>(code)));
  return value;
#else
  return widen_float16<float>(code);
#endif
}

DW_INLINE uint32_t narrow(float value, Dtype type) {
  if (type == Dtype::kBfloat16) return narrow_bfloat16(value);
#ifdef __CUDA_ARCH__
  uint16_t code;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(code) : "f"(value));
  return code;
#else
  return narrow_float16(value);
#endif
}

// Ways to move values between memory and floats. load() and unpack() are apart, so that a thread
// can start all its loads before it waits for one. Data is used once, so it streams past the cache.

struct OneValue {
  static constexpr int kCount = 1;

  DW_INLINE static uint32_t load(const char* array, Dtype type, int64_t index) {
    if (type == Dtype::kFloat32) return __ldcs(reinterpret_cast<const uint32_t*>(array) + index);
    return __ldcs(reinterpret_cast<const uint16_t*>(array) + index);
  }

  DW_INLINE static float unpack(uint32_t raw, Dtype type, int /*lane*/) {
    return type == Dtype::kFloat32 ? Lanes<float>::from_bits(raw) : widen(raw, type);
  }

  // Stores value(0).
  template <class Value>
  DW_INLINE static void store(char* array, Dtype type, int64_t index, const Value& value) {
    if (type == Dtype::kFloat32) {
      __stcs(reinterpret_cast<uint32_t*>(array) + index, Lanes<float>::bits(value(0)));
    } else {
      __stcs(reinterpret_cast<uint16_t*>(array) + index,
             static_cast<uint16_t>(narrow(value(0), type)));
    }
  }
};

struct FourValues {
  static constexpr int kCount = 4;

  DW_INLINE static bool fits(const char* array, Dtype type) {
    const auto mask = static_cast<uint64_t>((kCount * bytes_of(type)) - 1);
    return (reinterpret_cast<uint64_t>(array) & mask) == 0;
  }

  DW_INLINE static uint4 load(const char* array, Dtype type, int64_t index) {
    if (type == Dtype::kFloat32) return __ldcs(reinterpret_cast<const uint4*>(array + (index * 4)));
    const uint2 codes = __ldcs(reinterpret_cast<const uint2*>(array + (index * 2)));
    return {codes.x, codes.y, 0, 0};
  }

  DW_INLINE static float unpack(const uint4& raw, Dtype type, int lane) {
    if (type == Dtype::kFloat32) {
      const bool is_even = lane % 2 == 0;
      return Lanes<float>::from_bits(
          select(lane < 2, select(is_even, raw.x, raw.y), select(is_even, raw.z, raw.w)));
    }
    return widen((select(lane < 2, raw.x, raw.y) >> (16 * (lane % 2))) & 0xffffU, type);
  }

  // Stores value(0) to value(3).
  template <class Value>
  DW_INLINE static void store(char* array, Dtype type, int64_t index, const Value& value) {
    const auto bits = [&](int lane) { return Lanes<float>::bits(value(lane)); };
    const auto pair = [&](int low) {
      return narrow(value(low), type) | (narrow(value(low + 1), type) << 16);
    };
    if (type == Dtype::kFloat32) {
      __stcs(reinterpret_cast<uint4*>(array + (index * 4)),
             uint4{bits(0), bits(1), bits(2), bits(3)});
    } else {
      __stcs(reinterpret_cast<uint2*>(array + (index * 2)), uint2{pair(0), pair(2)});
    }
  }
};

// The sum over a block, in a fixed order. Every thread must call it, and every thread gets it.
template <class T>
DW_INLINE T block_sum(T value) {
  constexpr unsigned kWarps = kThreads / kWarpSize;
  __shared__ T warp_sums[kWarps];  // NOLINT(*-avoid-c-arrays)
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(0xffffffffU, value, distance);
  }
  if (threadIdx.x % kWarpSize == 0) warp_sums[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  T total = 0;
  for (const T& sum : warp_sums) total += sum;
  __syncthreads();  // The next call writes the same memory.
  return total;
}

}  // namespace dw::cuda
