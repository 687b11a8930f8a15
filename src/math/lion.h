// The Lion update rule. element.h describes a rule's interface.
#pragma once

#include "math/element.h"

namespace dw {

struct Lion {
  static constexpr bool kHasMean = true;
  static constexpr bool kHasSquare = false;

  Gradient gradient;
  Average blend;
  Average momentum;
  float keep;  // weight decay: 1 - lr * weight_decay
  float rate;

  template <class F>
  DW_INLINE F advance(Element<F>& element) const {
    const F grad = gradient.of(element);
    const F blended = blend.next(element.mean, grad);
    element.mean = momentum.next(element.mean, grad);
    // Not copysign: the sign of zero must stay zero, and a NaN must stay visible.
    return select(blended > F(0.0F), F(1.0F), select(blended < F(0.0F), F(-1.0F), blended));
  }

  template <class F>
  [[nodiscard]] DW_INLINE F moved(F param, F sign) const {
    return fma(F(-rate), sign, param * F(keep));
  }

  bool operator==(const Lion& other) const = default;
};

}  // namespace dw
