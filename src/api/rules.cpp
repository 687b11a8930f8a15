// Checks each optimizer's hyperparameters, and computes its coefficients in double precision.
#include "api/rules.h"

#include <array>
#include <cmath>
#include <cstdio>
#include <limits>
#include <string>

#include "core/error.h"

namespace dw {
namespace {

void require(bool holds, const char* name, double value, const char* expectation) {
  if (holds) return;
  std::array<char, 32> digits{};
  static_cast<void>(std::snprintf(digits.data(), digits.size(), "%g", value));
  refuse(std::string(name) + " is " + digits.data() + ", but must be " + expectation);
}

float finite(const char* name, double value) {
  require(std::abs(value) <= std::numeric_limits<float>::max(), name, value, "a finite number");
  return static_cast<float>(value);
}

float not_negative(const char* name, double value) {
  require(value >= 0, name, value, "0 or more");
  return finite(name, value);
}

Average average(const char* name, double beta) {
  require(beta >= 0 && beta <= 1, name, beta, "between 0 and 1");
  return {.beta = static_cast<float>(beta), .rest = static_cast<float>(1 - beta)};
}

bool has(const dw_options& options, int64_t flag) { return (options.flags & flag) != 0; }

Gradient gradient(const dw_options& options, bool penalize) {
  const float decay = not_negative("weight_decay", options.weight_decay);
  const float scale = finite("grad_scale", options.grad_scale);
  const float penalty = penalize ? decay : 0.0F;
  return {.scale = scale, .penalty = penalty, .is_plain = scale == 1 && penalty == 0};
}

// Returns the factor by which decoupled weight decay multiplies a parameter.
float keep(const dw_options& options) {
  finite("lr", options.lr);
  return finite("lr * weight_decay", 1 - (options.lr * options.weight_decay));
}

// Returns the bias correction, 1 - beta^step, or 1 if it is turned off.
double correction(const dw_options& options, const char* name, double beta, int64_t step) {
  if (!has(options, DW_BIAS_CORRECTION)) return 1;
  require(beta < 1, name, beta, "below 1 for bias correction");
  require(step >= 1, "step", static_cast<double>(step), "1 or more");
  return 1 - std::pow(beta, static_cast<double>(step));
}

}  // namespace

template <>
Adam make_rule(const dw_options& options, int64_t step) {
  const bool decoupled = has(options, DW_DECOUPLED_DECAY);
  return {
      .gradient = gradient(options, !decoupled),
      .first = average("beta1", options.beta1),
      .second = average("beta2", options.beta2),
      .keep = decoupled ? keep(options) : 1.0F,
      .rate = finite("lr", options.lr / correction(options, "beta1", options.beta1, step)),
      .root_scale =
          static_cast<float>(1 / std::sqrt(correction(options, "beta2", options.beta2, step))),
      .eps = not_negative("eps", options.eps),
  };
}

template <>
AdamRollback make_rule(const dw_options& options, int64_t step) {
  const auto forward = make_rule<Adam>(options, step);
  require(forward.first.beta > 0, "beta1", options.beta1, "above 0 for a step to be undone");
  require(forward.second.beta > 0, "beta2", options.beta2, "above 0 for a step to be undone");
  require(forward.keep != 0, "lr * weight_decay", 1, "another value for a step to be undone");
  return {forward};
}

template <>
Adagrad make_rule(const dw_options& options, int64_t /*step*/) {
  return {
      .gradient = gradient(options, true),
      .rate = finite("lr", options.lr),
      .eps = not_negative("eps", options.eps),
  };
}

template <>
Lion make_rule(const dw_options& options, int64_t /*step*/) {
  return {
      .gradient = gradient(options, false),
      .blend = average("beta1", options.beta1),
      .momentum = average("beta2", options.beta2),
      .keep = keep(options),
      .rate = finite("lr", options.lr),
  };
}

template <>
Lamb make_rule(const dw_options& options, int64_t step) {
  const float eps = not_negative("eps", options.eps);
  const bool inside = has(options, DW_EPS_INSIDE_ROOT);
  const float min_trust = not_negative("min_coeff", options.min_trust);
  require(options.max_trust >= options.min_trust, "max_coeff", options.max_trust,
          "at least min_coeff");
  return {
      .gradient = gradient(options, false),
      .first = average("beta1", options.beta1),
      .second = average("beta2", options.beta2),
      .eps_inside = inside ? eps : 0.0F,
      .eps_outside = inside ? 0.0F : eps,
      .weight_decay = static_cast<float>(options.weight_decay),
      .rate =
          finite("lr", options.lr * std::sqrt(correction(options, "beta2", options.beta2, step)) /
                           correction(options, "beta1", options.beta1, step)),
      .min_trust = min_trust,
      .max_trust =
          static_cast<float>(std::fmin(options.max_trust, std::numeric_limits<float>::max())),
  };
}

}  // namespace dw
