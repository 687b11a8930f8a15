#pragma once

#include "math/element.h"

namespace dw {

struct Lion {
  static constexpr bool kHasMean = true;
  static constexpr bool kHasSquare = false;

  Gradient gradient;
  Average blend;
  Average momentum;
  float keep;  // what weight decay leaves of a parameter
  float rate;

  template <class F>
  DW_INLINE F advance(Element<F>& element) const {
    const F grad = gradient.of(element);
    const F blended = blend.next(element.mean, grad);
    element.mean = momentum.next(element.mean, grad);
    // The sign. Zero stays zero, and NaN stays visible.
    return select(blended > F(0.0F), F(1.0F), select(blended < F(0.0F), F(-1.0F), blended));
  }

  template <class F>
  [[nodiscard]] DW_INLINE F moved(F param, F sign) const {
    return fma(F(-rate), sign, param * F(keep));
  }

  bool operator==(const Lion& other) const = default;
};

}  // namespace dw
