// Activations, norms and softmax. F is float or a vector of floats.
#pragma once

#include "math/scalar.h"

namespace dw {

// The function applied to a row, numbered as in deepwheel.h.
enum class Function : uint8_t {
  kIdentity,
  kGeluTanh,
  kGelu,
  kRelu,
  kSilu,
  kLayerNorm,
  kRmsNorm,
  kSoftmax,
};

DW_INLINE constexpr bool needs_whole_row(Function function) {
  return function >= Function::kLayerNorm;
}

// The lowest finite float. A running maximum starts here, since -inf - -inf would be NaN.
constexpr float kLowest = -3.40282347e38F;

DW_INLINE float minus_infinity() { return Lanes<float>::from_bits(0xff800000U); }

// Returns softmax's normalizing factor, 1 / the sum of the exponentials. It is 0 for a row that is
// wholly masked, so that the row gives zeros.
DW_INLINE float share_of(float total) { return total == 0 ? 0 : 1 / total; }

// The coefficients of GELU's tanh approximation. (1 + tanh(u)) / 2 is sigmoid(2u), and for GELU 2u
// is the cubic in x that gelu_logit() computes.
constexpr float kGeluLinear = 1.5957691216F;
constexpr float kGeluCubic = 0.0713548163F;

template <class F>
DW_INLINE F gelu_logit(F x) {
  return x * fma(x * x, F(kGeluCubic), F(kGeluLinear));
}

template <class F>
DW_INLINE F reciprocal(F x) {
  return F(1.0F) / x;
}

// Returns the derivative of GELU's tanh approximation.
template <class F>
DW_INLINE F gelu_tanh_slope(F x) {
  const F share = reciprocal(F(1.0F) + exp(-gelu_logit(x)));
  const F logit_slope = fma(x * x, F(3 * kGeluCubic), F(kGeluLinear));
  return fma(x * share * (F(1.0F) - share), logit_slope, share);
}

// Applies an element-wise activation: the identity, ReLU, GELU or SiLU.
template <class F>
DW_INLINE F activate(Function function, F x) {
  if (function == Function::kIdentity) return x;
  if (function == Function::kRelu) return select(x < F(0.0F), F(0.0F), x);
  if (function == Function::kGelu) return F(0.5F) * x * (F(1.0F) + erf(x * F(0.70710678F)));
  const F logit = function == Function::kSilu ? x : gelu_logit(x);
  return x / (F(1.0F) + exp(-logit));
}

// The statistics of a row that a norm or softmax needs.
struct Spread {
  float center;  // layer norm: the mean. RMS norm: 0. Softmax: the maximum.
  float factor;  // a norm: 1 / sqrt(variance + eps). Softmax: 1 / the sum of exponentials.
};

// Returns the statistics for a layer norm or RMS norm. `row.sum(map)` adds up map(value).
template <class Row>
DW_INLINE Spread norm_spread(const Row& row, int64_t width, Function function, float eps) {
  const auto count = static_cast<float>(width);
  const float mean =
      function == Function::kLayerNorm ? row.sum([](auto x) { return x; }) / count : 0;
  const float squares = row.sum([&](auto x) { return (x - mean) * (x - mean); });
  return {.center = mean, .factor = 1 / sqrt((squares / count) + eps)};
}

// Returns the statistics for any function. Softmax also needs `row.max()`.
template <class Row>
DW_INLINE Spread spread_of(const Row& row, int64_t width, Function function, float eps) {
  if (!needs_whole_row(function)) return {.center = 0, .factor = 1};
  if (function != Function::kSoftmax) return norm_spread(row, width, function, eps);
  const float peak = row.max();
  return {.center = peak, .factor = share_of(row.sum([&](auto x) { return exp(x - peak); }))};
}

template <class F>
DW_INLINE F normalized(Spread spread, F x) {
  return (x - spread.center) * spread.factor;
}

// Applies a norm or softmax to values of a row, given the row's statistics.
template <class F>
DW_INLINE F apply_spread(Function function, Spread spread, F x) {
  if (function == Function::kSoftmax) return exp(x - spread.center) * spread.factor;
  return normalized(spread, x);
}

// Applies any function to values of a row.
template <class F>
DW_INLINE F apply(Function function, Spread spread, F x) {
  return needs_whole_row(function) ? apply_spread(function, spread, x) : activate(function, x);
}

}  // namespace dw
