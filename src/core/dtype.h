#pragma once

#include "core/portable.h"

namespace dw {

// Numbered as in deepwheel.h.
enum class Dtype : uint8_t { kFloat32, kFloat16, kBfloat16 };

DW_INLINE constexpr int64_t bytes_of(Dtype type) { return type == Dtype::kFloat32 ? 4 : 2; }

}  // namespace dw
