// What an optimizer rule works on.
//
// A rule is a plain struct of coefficients with apply(Element<F>&), where F is float on a GPU and
// a vector of floats on a CPU. It uses only arithmetic, comparisons, fma, sqrt and select.
#pragma once

#include "math/scalar.h"

namespace dw {

template <class F>
struct Element {
  F param;
  F grad;
  F mean;
  F square;
};

// An exponential moving average. `rest` is 1 - beta, taken in double: float would lose its digits.
struct Average {
  float beta;
  float rest;

  template <class F>
  [[nodiscard]] DW_INLINE F next(F average, F sample) const {
    return fma(F(beta), average, F(rest) * sample);
  }

  template <class F>
  [[nodiscard]] DW_INLINE F previous(F average, F sample) const {
    return fma(F(-rest), sample, average) / F(beta);
  }
};

// The gradient as a rule sees it: scaled, plus an L2 penalty.
struct Gradient {
  float scale;
  float penalty;

  template <class F>
  [[nodiscard]] DW_INLINE F of(const Element<F>& element) const {
    const F scaled = element.grad * F(scale);
    return penalty == 0.0F ? scaled : fma(F(penalty), element.param, scaled);
  }
};

}  // namespace dw
