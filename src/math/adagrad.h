// The Adagrad update rule. element.h describes a rule's interface.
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
  DW_INLINE Quotient<F> advance(Element<F>& element) const {
    const F grad = gradient.of(element);
    element.square = fma(grad, grad, element.square);
    return {.numerator = grad, .denominator = sqrt(element.square) + F(eps)};
  }

  template <class F>
  [[nodiscard]] DW_INLINE F moved(F param, const Quotient<F>& step) const {
    return fma(F(-rate), step.value(), param);
  }
};

}  // namespace dw
