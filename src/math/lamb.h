// The LAMB update rule. element.h describes a rule's interface.
#pragma once

#include "math/element.h"

namespace dw {

// The squared L2 norms of a parameter tensor and of its update direction.
struct LambNorms {
  double param;
  double direction;
};

// LAMB takes two passes. The first only reads, and sums the squares of the parameter and of
// direction(). The second applies trusting(trust(sums)).
struct Lamb {
  static constexpr bool kHasMean = true;
  static constexpr bool kHasSquare = true;

  Gradient gradient;
  Average first;
  Average second;
  float eps_inside;
  float eps_outside;
  float weight_decay;
  float rate;  // the learning rate, with both bias corrections
  float min_trust;
  float max_trust;

  template <class F>
  DW_INLINE Quotient<F> advance(Element<F>& element) const {
    const F grad = gradient.of(element);
    element.mean = first.next(element.mean, grad);
    element.square = second.next(element.square, grad * grad);
    return {.numerator = element.mean,
            .denominator = sqrt(element.square + F(eps_inside)) + F(eps_outside)};
  }

  template <class F>
  [[nodiscard]] DW_INLINE F direction(F param, const Quotient<F>& step) const {
    return fma(F(weight_decay), param, step.value());
  }

  // Returns the trust ratio, norm(param) / norm(direction), clamped. It is 1 if either norm is 0.
  [[nodiscard]] DW_INLINE float trust(const LambNorms& sums) const {
    if (sums.param == 0.0 || sums.direction == 0.0) return 1.0F;
    const float ratio = sqrt(static_cast<float>(sums.param / sums.direction));
    return select(ratio > max_trust, max_trust, select(ratio < min_trust, min_trust, ratio));
  }

  // Returns this rule with its learning rate multiplied by a trust ratio.
  [[nodiscard]] DW_INLINE Lamb trusting(float ratio) const {
    Lamb scaled = *this;
    scaled.rate *= ratio;
    return scaled;
  }

  template <class F>
  [[nodiscard]] DW_INLINE F moved(F param, const Quotient<F>& step) const {
    return fma(F(-rate), direction(param, step), param);
  }

  bool operator==(const Lamb& other) const = default;
};

}  // namespace dw
