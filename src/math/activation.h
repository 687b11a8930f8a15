// Activations, norms and softmax. F is float or a vector of floats.
#pragma once

#include "math/scalar.h"

namespace dw {

// Numbered as in deepwheel.h.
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

// A peak starts here and not at minus infinity, which less itself would be NaN.
constexpr float kLowest = -3.40282347e38F;

DW_INLINE float minus_infinity() { return Lanes<float>::from_bits(0xff800000U); }

// What turns exponentials into shares. A row that is wholly masked gives zeros.
DW_INLINE float share_of(float total) { return total == 0 ? 0 : 1 / total; }

// (1 + tanh(u)) / 2 is the logistic function of 2u, which for GELU is this cubic in x.
constexpr float kGeluLinear = 1.5957691216F;
constexpr float kGeluCubic = 0.0713548163F;

template <class F>
DW_INLINE F gelu_logit(F x) {
  return x * fma(x * x, F(kGeluCubic), F(kGeluLinear));
}

template <class F>
DW_INLINE F gelu_tanh_slope(F x) {
  const F share = F(1.0F) / (F(1.0F) + exp(-gelu_logit(x)));
  const F logit_slope = fma(x * x, F(3 * kGeluCubic), F(kGeluLinear));
  return fma(x * share * (F(1.0F) - share), logit_slope, share);
}

template <class F>
DW_INLINE F activate(Function function, F x) {
  if (function == Function::kIdentity) return x;
  if (function == Function::kRelu) return select(x < F(0.0F), F(0.0F), x);
  if (function == Function::kGelu) return F(0.5F) * x * (F(1.0F) + erf(x * F(0.70710678F)));
  const F logit = function == Function::kSilu ? x : gelu_logit(x);
  return x / (F(1.0F) + exp(-logit));
}

// What a norm or softmax knows of its row.
struct Spread {
  float center;
  float factor;
};

// A row has max(), and sum(map), which adds up map(value).
template <class Row>
DW_INLINE Spread norm_spread(const Row& row, int64_t width, Function function, float eps) {
  const auto count = static_cast<float>(width);
  const float mean =
      function == Function::kLayerNorm ? row.sum([](auto x) { return x; }) / count : 0;
  const float squares = row.sum([&](auto x) { return (x - mean) * (x - mean); });
  return {mean, 1 / sqrt((squares / count) + eps)};
}

template <class Row>
DW_INLINE Spread spread_of(const Row& row, int64_t width, Function function, float eps) {
  if (!needs_whole_row(function)) return {0, 1};
  if (function != Function::kSoftmax) return norm_spread(row, width, function, eps);
  const float peak = row.max();
  return {peak, share_of(row.sum([&](auto x) { return exp(x - peak); }))};
}

template <class F>
DW_INLINE F normalized(Spread spread, F x) {
  return (x - spread.center) * spread.factor;
}

template <class F>
DW_INLINE F apply(Function function, Spread spread, F x) {
  if (!needs_whole_row(function)) return activate(function, x);
  if (function == Function::kSoftmax) return exp(x - spread.center) * spread.factor;
  return normalized(spread, x);
}

}  // namespace dw
