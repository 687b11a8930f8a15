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
  DW_INLINE void apply(Element<F>& element) const {
    const F grad = gradient.of(element);
    const F blended = blend.next(element.mean, grad);
    // Zero stays zero, and NaN stays visible.
    const F sign = select(blended > F(0.0F), F(1.0F), select(blended < F(0.0F), F(-1.0F), blended));
    element.param = fma(F(-rate), sign, element.param * F(keep));
    element.mean = momentum.next(element.mean, grad);
  }
};

}  // namespace dw
