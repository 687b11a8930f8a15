// Limits that kernels and their launchers share.
#pragma once

#include "core/portable.h"

namespace dw::cuda {

constexpr int kThreads = 256;
constexpr int kWarpSize = 32;

// All that Pascal takes, and all that any card takes with driver 525.
constexpr uint64_t kMaxArgumentBytes = 4096;

}  // namespace dw::cuda
