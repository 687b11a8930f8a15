#pragma once

#include "math/element.h"

namespace dw {

struct Adagrad {
  static constexpr bool kHasMean = false;
  static constexpr bool kHasSquare = true;

  Gradient gradient;
  float rate;
  float eps;

  template <class F>
  DW_INLINE void apply(Element<F>& element) const {
    const F grad = gradient.of(element);
    element.square = fma(grad, grad, element.square);
    element.param = fma(F(-rate), grad / (sqrt(element.square) + F(eps)), element.param);
  }
};

}  // namespace dw
