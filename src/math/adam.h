#pragma once

#include "math/element.h"

namespace dw {

struct Adam {
  static constexpr bool kHasMean = true;
  static constexpr bool kHasSquare = true;

  Gradient gradient;
  Average first;
  Average second;
  float keep;        // what decoupled weight decay leaves of a parameter
  float rate;        // the learning rate over the first moment's bias correction
  float root_scale;  // the second moment's bias correction, applied to its root
  float eps;

  template <class F>
  [[nodiscard]] DW_INLINE F direction(const Element<F>& element) const {
    return element.mean / fma(sqrt(element.square), F(root_scale), F(eps));
  }

  template <class F>
  DW_INLINE void apply(Element<F>& element) const {
    const F grad = gradient.of(element);
    element.mean = first.next(element.mean, grad);
    element.square = second.next(element.square, grad * grad);
    element.param = fma(F(-rate), direction(element), element.param * F(keep));
  }
};

// Undoes `forward`, given the same gradient.
struct AdamRollback {
  static constexpr bool kHasMean = true;
  static constexpr bool kHasSquare = true;

  Adam forward;

  template <class F>
  DW_INLINE void apply(Element<F>& element) const {
    element.param =
        fma(F(forward.rate), forward.direction(element), element.param) / F(forward.keep);
    const F grad = forward.gradient.of(element);
    element.mean = forward.first.previous(element.mean, grad);
    // Rounding can leave a tiny negative value, whose root would be NaN in the next step.
    const F square = forward.second.previous(element.square, grad * grad);
    element.square = select(square < F(0.0F), F(0.0F), square);
  }
};

}  // namespace dw
