// The unit in which the vectorized kernels move values, which their launchers must know too.
#pragma once

#include "core/portable.h"

namespace dw::cuda {

// An octet is eight neighbouring values: one 128-bit access for 16-bit types, and two for float32.
constexpr int kOctet = 8;
constexpr int kAccessBytes = 16;

DW_INLINE bool starts_an_octet(const char* address) {
  return reinterpret_cast<uint64_t>(address) % kAccessBytes == 0;
}

}  // namespace dw::cuda
