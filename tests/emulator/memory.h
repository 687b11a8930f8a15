// Emulated device memory, which is as separate from host memory as a discrete GPU's.
//
// A process that never allocates any has none of these rules, and its kernels run on host memory.
#pragma once

#include <cstddef>

namespace emulator {

// Opens device memory to a running kernel. At other times, touching it is a segmentation fault.
class KernelAccess {
 public:
  KernelAccess(const void* arguments, size_t bytes);
  ~KernelAccess();
  KernelAccess(const KernelAccess&) = delete;
  KernelAccess& operator=(const KernelAccess&) = delete;

  // Whether the kernel has read or written host memory.
  [[nodiscard]] static bool has_strayed();
};

}  // namespace emulator
