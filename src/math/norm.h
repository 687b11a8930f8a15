// The weights and settings of a layer norm or an RMS norm.
#pragma once

#include "math/activation.h"
#include "math/values.h"

namespace dw {

// A norm: dw_norm, checked.
struct Norm {
  Function function;  // the identity for none, which has no gain
  float eps;
  float gain_offset;
  Values gain;
  Values shift;

  // Normalizes one value, given its column's gain and shift.
  [[nodiscard]] DW_INLINE float apply(Spread spread, float x, float its_gain,
                                      float its_shift) const {
    return (normalized(spread, x) * (its_gain + gain_offset)) + its_shift;
  }
};

}  // namespace dw
