// The element types of arrays, and their sizes.
#pragma once

#include "core/portable.h"

namespace dw {

// An element type, numbered as in deepwheel.h.
enum class Dtype : uint8_t { kFloat32, kFloat16, kBfloat16, kInt8, kBool };

DW_INLINE constexpr int64_t bytes_of(Dtype type) {
  if (type == Dtype::kFloat32) return 4;
  return type < Dtype::kInt8 ? 2 : 1;
}

}  // namespace dw
