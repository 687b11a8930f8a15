// Programmatic dependent launch: in a graph, a kernel loads weights while the last one finishes.
// Before compute capability 9.0, and outside a graph, only the prefetch does anything.
#pragma once

#include "cuda/kernels/device.h"

namespace dw::cuda {

DW_INLINE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Until this returns, a kernel must not touch what an earlier kernel of its graph reads or writes,
// unless all only read it. At least one block must call it.
DW_INLINE void wait_for_last_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Starts to bring an array into the L2 cache, as far as one cache line for each thread reaches.
DW_INLINE void prefetch([[maybe_unused]] Values values, [[maybe_unused]] int64_t count) {
#ifdef __CUDA_ARCH__
  const int offset = this_thread() * 128;
  if (values && offset < count * bytes_of(values.type)) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(values.data + offset));
  }
#endif
}

}  // namespace dw::cuda
