// The Adam and AdamW update rule, and its rollback. element.h describes a rule's interface.
#pragma once

#include "math/element.h"

namespace dw {

struct Adam {
  static constexpr bool kHasMean = true;
  static constexpr bool kHasSquare = true;

  Gradient gradient;
  Average first;
  Average second;
  float keep;        // AdamW's weight decay: 1 - lr * weight_decay, or 1 for Adam
  float rate;        // the learning rate over the first moment's bias correction
  float root_scale;  // 1 / sqrt(the second moment's bias correction)
  float eps;

  template <class F>
  [[nodiscard]] DW_INLINE Quotient<F> direction(const Element<F>& element) const {
    return {.numerator = element.mean,
            .denominator = fma(sqrt(element.square), F(root_scale), F(eps))};
  }

  template <class F>
  DW_INLINE Quotient<F> advance(Element<F>& element) const {
    const F grad = gradient.of(element);
    element.mean = first.next(element.mean, grad);
    element.square = second.next(element.square, grad * grad);
    return direction(element);
  }

  template <class F>
  [[nodiscard]] DW_INLINE F moved(F param, const Quotient<F>& step) const {
    return fma(F(-rate), step.value(), param * F(keep));
  }

  bool operator==(const Adam& other) const = default;
};

// The rule that undoes the Adam step `forward`, given the same gradient.
struct AdamRollback {
  static constexpr bool kHasMean = true;
  static constexpr bool kHasSquare = true;

  Adam forward;

  // Restores the moments, and returns the earlier parameter. The parameter is restored first, since
  // an L2 penalty makes the gradient depend on it.
  template <class F>
  DW_INLINE F advance(Element<F>& element) const {
    const F undone = fma(F(forward.rate), forward.direction(element).value(), element.param);
    element.param = undone / F(forward.keep);
    const F grad = forward.gradient.of(element);
    element.mean = forward.first.previous(element.mean, grad);
    // Rounding can leave a tiny negative value, whose root would be NaN in the next step.
    const F square = forward.second.previous(element.square, grad * grad);
    element.square = select(square < F(0.0F), F(0.0F), square);
    return element.param;
  }

  template <class F>
  [[nodiscard]] DW_INLINE F moved(F /*param*/, F earlier) const {
    return earlier;
  }
};

}  // namespace dw
