// The limit on a tensor's size, and division that rounds up.
#pragma once

#include "core/portable.h"

namespace dw {

// The most values in a tensor: far above any real one, yet too few for byte counts to overflow.
constexpr int64_t kMaxSize = int64_t{1} << 40;

DW_INLINE constexpr int64_t divide_up(int64_t count, int64_t unit) {
  return (count + unit - 1) / unit;
}

}  // namespace dw
