// Helpers for all CUDA kernels: loads and stores, thread indexes, and warp and block reductions.
#pragma once

#include "core/dtype.h"
#include "cuda/kernels/shape.h"
#include "math/values.h"

// Defines a kernel. Each takes one struct, whose size the driver then checks at every launch.
// A third argument is the number of blocks that must fit a multiprocessor, which limits registers.
#ifndef DW_KERNEL
#define DW_KERNEL(name, Arguments, ...)                                                       \
  extern "C" __global__ void __launch_bounds__(dw::cuda::kThreads __VA_OPT__(, ) __VA_ARGS__) \
      name(const Arguments arguments)
#endif

namespace dw::cuda {

// OneValue and FourValues move values between global memory and floats, at scalar and vector width.
// load() and unpack() are separate, so that a thread can start all its loads before it waits for
// one.

enum class Use : uint8_t { kOnce, kAgain };  // A cache hint: kOnce makes a streaming load.

template <Use kUse, class T>
DW_INLINE T fetch(const char* array, int64_t index) {
  const T* address = reinterpret_cast<const T*>(array) + index;
  if constexpr (kUse == Use::kOnce) return __ldcs(address);
  return __ldca(address);
}

struct OneValue {
  static constexpr int kCount = 1;

  template <Use kUse = Use::kOnce>
  DW_INLINE static uint32_t load(const char* array, Dtype type, int64_t index) {
    if (type == Dtype::kFloat32) return fetch<kUse, uint32_t>(array, index);
    return fetch<kUse, uint16_t>(array, index);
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

  // Returns whether the array is aligned for loads and stores of four values.
  DW_INLINE static bool fits(const char* array, Dtype type) {
    const auto mask = static_cast<uint64_t>((kCount * bytes_of(type)) - 1);
    return (reinterpret_cast<uint64_t>(array) & mask) == 0;
  }

  template <Use kUse = Use::kOnce>
  DW_INLINE static uint4 load(const char* array, Dtype type, int64_t index) {
    if (type == Dtype::kFloat32) return fetch<kUse, uint4>(array + (index * 4), 0);
    const auto codes = fetch<kUse, uint2>(array + (index * 2), 0);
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

template <class... Arrays>
DW_INLINE bool all_fit(Arrays... arrays) {
  return (FourValues::fits(arrays.data, arrays.type) && ...);
}

// An array that lives in registers, so long as every loop over it is unrolled.
template <class T, int kSize>
struct Array {
  T items[static_cast<unsigned>(kSize)];  // NOLINT(*-avoid-c-arrays)

  DW_INLINE T& operator[](int64_t index) { return items[index]; }
  DW_INLINE const T& operator[](int64_t index) const { return items[index]; }
};

template <class Width>
DW_INLINE Array<float, Width::kCount> load_floats(Values values, int64_t index) {
  const auto raw = Width::template load<Use::kAgain>(values.data, values.type, index);
  Array<float, Width::kCount> floats{};
  DW_UNROLL
  for (int lane = 0; lane < Width::kCount; ++lane) {
    floats[lane] = Width::unpack(raw, values.type, lane);
  }
  return floats;
}

DW_INLINE int this_thread() { return static_cast<int>(threadIdx.x); }
DW_INLINE int this_block() { return static_cast<int>(blockIdx.x); }
DW_INLINE int this_lane() { return this_thread() % kWarpSize; }

constexpr int kWarps = kThreads / kWarpSize;

// Warp reduction: combines a warp's values. Every lane must call it, and gets the result.
template <class T, class Combine>
DW_INLINE T warp_reduce(T value, const Combine& combine) {
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(0xffffffffU, value, distance));
  }
  return value;
}

// Block reduction: combines a block's values in a fixed order.
// Every thread must call it, and gets the result.
template <class T, class Combine>
DW_INLINE T block_reduce(T value, const Combine& combine) {
  __shared__ Array<T, kWarps> of_warps;
  value = warp_reduce(value, combine);
  if (threadIdx.x % kWarpSize == 0) of_warps[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  T total = of_warps[0];
  for (int warp = 1; warp < kWarps; ++warp) total = combine(total, of_warps[warp]);
  __syncthreads();  // The next call writes the same memory.
  return total;
}

template <class T>
DW_INLINE T block_sum(T value) {
  return block_reduce(value, [](T a, T b) { return a + b; });
}

DW_INLINE float block_max(float value) {
  return block_reduce(value, [](float a, float b) { return greater(a, b); });
}

}  // namespace dw::cuda
