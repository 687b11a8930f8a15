// The parts of CUDA C++ that our kernels use, for a host compiler.
#pragma once

#include <cstdint>
#include <cstring>

#include "machine.h"

// NOLINTBEGIN(bugprone-reserved-identifier,bugprone-macro-parentheses): these are CUDA's names.
#define __shared__ static  // One block runs at a time.
#define threadIdx (::emulator::thread_index())
#define blockIdx (::emulator::block_index())

#define DW_KERNEL(name, Arguments, ...)                                                   \
  namespace {                                                                             \
  struct name##_kernel {                                                                  \
    static void run(const Arguments& arguments);                                          \
    static void start(const void* data) { run(*static_cast<const Arguments*>(data)); }    \
  };                                                                                      \
  const ::emulator::Kernel name##_entry(#name, sizeof(Arguments), &name##_kernel::start); \
  }                                                                                       \
  void name##_kernel::run(const Arguments& arguments)

struct uint2 {
  unsigned x, y;
};
struct uint4 {
  unsigned x, y, z, w;
};

template <class T>
T __ldcs(const T* address) {
  T value{};
  if (emulator::check_alignment(address, sizeof(T))) std::memcpy(&value, address, sizeof(T));
  return value;
}

template <class T>
T __ldca(const T* address) {
  return __ldcs(address);
}

template <class T>
void __stcs(T* address, T value) {
  if (emulator::check_alignment(address, sizeof(T))) std::memcpy(address, &value, sizeof(T));
}

template <class T>
void __stwb(T* address, T value) {
  __stcs(address, value);
}

template <class T>
T __ldcg(const T* address) {
  return __ldcs(address);
}

inline unsigned atomicAdd(unsigned* address, unsigned value) {  // NOLINT(*-identifier-naming)
  return (*address += value) - value;
}

inline void __threadfence() {}

inline void __syncthreads() { emulator::wait_for_block(); }

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  std::uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(T));
  bits = emulator::exchange(mask, bits, static_cast<unsigned>(distance));
  std::memcpy(&value, &bits, sizeof(T));
  return value;
}

inline void __syncwarp() { __shfl_xor_sync(0xffffffffU, 0, 0); }
// NOLINTEND(bugprone-reserved-identifier,bugprone-macro-parentheses)
