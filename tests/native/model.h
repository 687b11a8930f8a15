// Fixtures for optimizer tests: parameters with random contents, and the call that steps them.
#pragma once

#include <algorithm>
#include <array>
#include <optional>
#include <random>
#include <vector>

#include "arrays.h"
#include "deepwheel_inference.h"
#include "harness.h"

namespace test {

constexpr std::array<uint8_t, 3> kTypes{DW_FLOAT32, DW_FLOAT16, DW_BFLOAT16};
constexpr std::array<int64_t, 5> kRules{DW_ADAM, DW_ADAM_ROLLBACK, DW_ADAGRAD, DW_LION, DW_LAMB};

constexpr dw_options kOptions{
    .lr = 0.05,
    .beta1 = 0.8371,  // No two test values cancel exactly, where Lion's sign would be arbitrary.
    .beta2 = 0.95,
    .eps = 1e-3,
    .weight_decay = 0.1,
    .grad_scale = 1,
    .min_trust = 0.01,
    .max_trust = 10,
    .flags = DW_BIAS_CORRECTION | DW_DECOUPLED_DECAY,
};

struct Types {
  uint8_t param = DW_FLOAT32;
  uint8_t grad = DW_FLOAT32;
  uint8_t state = DW_FLOAT32;
};

struct Parameter {
  Parameter(size_t size, Types types, size_t shift = 0)
      : param(types.param, size, shift),
        grad(types.grad, size, shift),
        mean(types.state, size, shift),
        square(types.state, size, shift) {}

  Parameter& randomize(std::mt19937& random) {
    std::uniform_real_distribution<double> around_zero(-1, 1);
    for (size_t i = 0; i < param.size(); ++i) {
      param.set(i, around_zero(random));
      grad.set(i, around_zero(random));
      mean.set(i, around_zero(random));
      square.set(i, 1.2 + around_zero(random));
    }
    return *this;
  }

  dw_parameter row() {
    return {
        .param = param.data(),
        .grad = grad.data(),
        .mean = mean.data(),
        .square = square.data(),
        .copy = copy ? copy->data() : nullptr,
        .size = static_cast<int64_t>(param.size()),
        .step = step,
        .group = group,
        .param_type = param.type(),
        .grad_type = grad.type(),
        .state_type = mean.type(),
        .copy_type = copy ? copy->type() : uint8_t{0},
    };
  }

  bool operator==(const Parameter& other) const = default;

  Array param;
  Array grad;
  Array mean;
  Array square;
  std::optional<Array> copy;
  int64_t step = 3;
  int32_t group = 0;
};

using Model = std::vector<Parameter>;

// An optimizer call, whose arguments a test may spoil before it runs.
struct Call {
  Call(int64_t which_rule, Model& model, std::vector<dw_options> options = {kOptions})
      : rule(which_rule), groups(std::move(options)), trust(model.size()) {
    for (Parameter& each : model) rows.push_back(each.row());
    workspace.resize(static_cast<size_t>(dw_optimizer_workspace(rows.data(), std::ssize(rows))));
  }

  dw_status attempt(const dw_executor& executor) {
    dw_step step{};
    step.rule = rule;
    step.parameters = rows.data();
    step.parameter_count = std::ssize(rows);
    step.groups = groups.data();
    step.group_count = std::ssize(groups);
    step.trust = trust.data();
    step.workspace = workspace.data();
    return dw_optimizer_step(&step, &executor);
  }

  void run(const dw_executor& executor) {
    if (attempt(executor) != DW_OK) fail(dw_last_error());
  }

  int64_t rule;
  std::vector<dw_options> groups;
  std::vector<dw_parameter> rows;
  std::vector<float> trust;
  std::vector<char> workspace;
};

inline bool runs_on(const dw_executor& executor, int64_t rule) {
  return executor.gpu == DW_CPU || (rule != DW_ADAGRAD && rule != DW_ADAM_ROLLBACK);
}

// Returns a generator with a fixed seed, so that every run sees the same values.
inline std::mt19937 seeded(unsigned seed) { return std::mt19937(seed); }

}  // namespace test
