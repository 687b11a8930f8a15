// The block size and limits that CUDA kernels and their launchers share.
#pragma once

#include "core/portable.h"

namespace dw::cuda {

constexpr int kThreads = 256;
constexpr int kWarpSize = 32;

// The limit on a kernel's arguments on Pascal, and on every GPU with driver 525.
constexpr uint64_t kMaxArgumentBytes = 4096;

}  // namespace dw::cuda
