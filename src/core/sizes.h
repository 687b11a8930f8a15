#pragma once

#include "core/portable.h"

namespace dw {

// Values in one tensor: far above any real one, and low enough that byte counts cannot overflow.
constexpr int64_t kMaxSize = int64_t{1} << 40;

DW_INLINE constexpr int64_t divide_up(int64_t count, int64_t unit) {
  return (count + unit - 1) / unit;
}

}  // namespace dw
