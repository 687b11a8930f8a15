// The building blocks of optimizer update rules.
//
// A rule is a plain struct of coefficients with two methods. advance(element) updates the moments,
// and moved(param, what advance returned) returns the new parameter. F is float on a GPU and a
// vector of floats on a CPU. Rules use only arithmetic, comparisons, fma, sqrt and select.
#pragma once

#include "math/scalar.h"

namespace dw {

// A parameter's value, with its gradient and its first and second moments.
template <class F>
struct Element {
  F param;
  F grad;
  F mean;
  F square;
};

// A deferred division, so that a CPU need not wait for the square root and then for the quotient.
template <class F>
struct Quotient {
  F numerator;
  F denominator;

  [[nodiscard]] DW_INLINE F value() const { return numerator / denominator; }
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

  bool operator==(const Average& other) const = default;
};

// The adjustment of a gradient before a rule uses it: a scale, plus an L2 penalty.
struct Gradient {
  float scale;
  float penalty;
  bool is_plain;  // neither applies

  template <class F>
  [[nodiscard]] DW_INLINE F of(const Element<F>& element) const {
    if (is_plain) return element.grad;
    return fma(F(penalty), element.param, element.grad * F(scale));
  }

  bool operator==(const Gradient& other) const = default;
};

}  // namespace dw
