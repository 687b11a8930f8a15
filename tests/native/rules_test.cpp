// Tests of each optimizer rule against its formula in double precision.
#include <cmath>
#include <string>

#include "model.h"

namespace test {
namespace {

struct Values {
  double param;
  double grad;
  double mean;
  double square;
};

Values values_at(const Parameter& each, size_t i, const dw_options& o) {
  return {.param = each.param.at(i),
          .grad = each.grad.at(i) * o.grad_scale,
          .mean = each.mean.at(i),
          .square = each.square.at(i)};
}

double correction(const dw_options& o, double beta, int64_t step) {
  return (o.flags & DW_BIAS_CORRECTION) != 0 ? 1 - std::pow(beta, step) : 1;
}

double mix(double beta, double old, double fresh) { return (beta * old) + ((1 - beta) * fresh); }

double adam_move(const Values& v, const dw_options& o, int64_t step) {
  return o.lr * v.mean / correction(o, o.beta1, step) /
         (std::sqrt(v.square / correction(o, o.beta2, step)) + o.eps);
}

Values adam(Values v, const dw_options& o, int64_t step) {
  const bool decoupled = (o.flags & DW_DECOUPLED_DECAY) != 0;
  const double grad = decoupled ? v.grad : v.grad + (o.weight_decay * v.param);
  v.mean = mix(o.beta1, v.mean, grad);
  v.square = mix(o.beta2, v.square, grad * grad);
  v.param -= adam_move(v, o, step) + (decoupled ? o.lr * o.weight_decay * v.param : 0);
  return v;
}

Values adagrad(Values v, const dw_options& o) {
  const double grad = v.grad + (o.weight_decay * v.param);
  v.square += grad * grad;
  v.param -= o.lr * grad / (std::sqrt(v.square) + o.eps);
  return v;
}

Values lion(Values v, const dw_options& o) {
  v.param -= o.lr * (std::copysign(1.0, mix(o.beta1, v.mean, v.grad)) + (o.weight_decay * v.param));
  v.mean = mix(o.beta2, v.mean, v.grad);
  return v;
}

double lamb_direction(Values& v, const dw_options& o) {
  v.mean = mix(o.beta1, v.mean, v.grad);
  v.square = mix(o.beta2, v.square, v.grad * v.grad);
  const bool inside = (o.flags & DW_EPS_INSIDE_ROOT) != 0;
  return (v.mean / (inside ? std::sqrt(v.square + o.eps) : std::sqrt(v.square) + o.eps)) +
         (o.weight_decay * v.param);
}

double lamb_trust(const Parameter& each, const dw_options& o) {
  double params = 0;
  double directions = 0;
  for (size_t i = 0; i < each.param.size(); ++i) {
    Values v = values_at(each, i, o);
    params += v.param * v.param;
    directions += std::pow(lamb_direction(v, o), 2);
  }
  if (params == 0 || directions == 0) return 1;
  return std::clamp(std::sqrt(params / directions), o.min_trust, o.max_trust);
}

Values lamb(Values v, const dw_options& o, int64_t step, double trust) {
  const double direction = lamb_direction(v, o);
  v.param -= o.lr * trust * direction * std::sqrt(correction(o, o.beta2, step)) /
             correction(o, o.beta1, step);
  return v;
}

// Expects a value to be correctly rounded, give or take the error of float arithmetic.
void expect_near(const Array& array, size_t i, double expected, const char* name) {
  if (std::abs(array.at(i) - expected) <= (spacing(expected, array.type()) / 2) + 1e-6) return;
  fail(std::string(name) + "[" + std::to_string(i) + "] of " + std::to_string(array.size()) +
       " is " + std::to_string(array.at(i)) + ", not " + std::to_string(expected));
}

void expect_stepped(int64_t rule, const Parameter& before, const Parameter& after,
                    const dw_options& o, float reported_trust) {
  const double trust = rule == DW_LAMB ? lamb_trust(before, o) : 0;
  expect(std::abs(reported_trust - trust) <= 1e-5 * trust, "the trust ratio");
  for (size_t i = 0; i < before.param.size(); ++i) {
    Values v = values_at(before, i, o);
    if (rule == DW_ADAM) v = adam(v, o, before.step);
    if (rule == DW_ADAGRAD) v = adagrad(v, o);
    if (rule == DW_LION) v = lion(v, o);
    if (rule == DW_LAMB) v = lamb(v, o, before.step, trust);
    expect_near(after.param, i, v.param, "param");
    expect_near(after.mean, i, v.mean, "mean");
    expect_near(after.square, i, v.square, "square");
    if (after.copy) {
      expect(after.copy->at(i) == rounded(after.param.at(i), after.copy->type()), "a true copy");
    }
  }
  expect(after.grad == before.grad, "an unchanged gradient");
  expect(after.param.neighbours_untouched() && after.mean.neighbours_untouched() &&
             after.square.neighbours_untouched() &&
             (!after.copy || after.copy->neighbours_untouched()),
         "no stray write");
}

void check(const Model& before, const std::vector<dw_options>& groups,
           const dw_executor& executor) {
  for (const int64_t rule : {DW_ADAM, DW_ADAGRAD, DW_LION, DW_LAMB}) {
    if (!runs_on(executor, rule)) continue;
    Model after = before;
    Call call(rule, after, groups);
    call.run(executor);
    for (size_t i = 0; i < before.size(); ++i) {
      expect_stepped(rule, before[i], after[i], groups[static_cast<size_t>(before[i].group)],
                     call.trust[i]);
    }
  }
}

const Case kEveryMix("every mix of types, around each vector width", [](const auto& executor) {
  auto random = seeded(1);
  Model model;
  for (const uint8_t param : kTypes) {
    for (const uint8_t grad : kTypes) {
      for (const uint8_t state : kTypes) {
        for (const size_t size : {0U, 1U, 3U, 15U, 16U, 17U, 31U, 32U, 33U, 64U, 65U, 263U}) {
          model.emplace_back(size, Types{.param = param, .grad = grad, .state = state}, size % 2)
              .randomize(random);
        }
      }
    }
  }
  check(model, {kOptions}, executor);
});

const Case kRandomModels("random models and settings", [](const auto& executor) {
  auto random = seeded(2);
  const auto between = [&](double low, double high) {
    return std::uniform_real_distribution<double>(low, high)(random);
  };
  std::vector<dw_options> groups;
  groups.reserve(8);
  for (int64_t flags = 0; flags < 8; ++flags) {
    groups.push_back({.lr = between(0, 0.1),
                      .beta1 = between(0, 0.9),
                      .beta2 = between(0.5, 0.999),
                      .eps = between(0, 0.01),
                      .weight_decay = between(0, 0.2),
                      .grad_scale = between(0.2, 1),
                      .min_trust = between(0, 1),
                      .max_trust = between(1, 2),
                      .flags = flags});
  }
  Model model;
  for (int count = 0; count < 150; ++count) {
    const uint8_t type = kTypes[random() % 3];
    const Types types{
        .param = type, .grad = type, .state = random() % 2 == 0 ? type : uint8_t{DW_FLOAT32}};
    auto& each = model.emplace_back(random() % 300, types, random() % 9).randomize(random);
    each.step = 1 + static_cast<int64_t>(random() % 1000);
    each.group = static_cast<int32_t>(random() % groups.size());
    if (count % 3 == 0) each.copy.emplace(kTypes[random() % 3], each.param.size(), random() % 9);
  }
  check(model, groups, executor);
});

const Case kSeveralChunks("tensors of several chunks", [](const auto& executor) {
  auto random = seeded(3);
  Model model;
  model.emplace_back(65537, Types{}).randomize(random).copy.emplace(DW_FLOAT16, 65537);
  const Types all_bfloat16{.param = DW_BFLOAT16, .grad = DW_BFLOAT16, .state = DW_BFLOAT16};
  model.emplace_back(32771, all_bfloat16, 1).randomize(random);
  check(model, {kOptions}, executor);
});

const Case kRollback("rollback undoes a step", Where::kCpu, [](const auto& executor) {
  auto random = seeded(4);
  for (int64_t flags = 0; flags < 4; ++flags) {
    dw_options options = kOptions;
    options.flags = flags;
    Model model;
    Parameter& each = model.emplace_back(333, Types{}).randomize(random);
    for (size_t i = 0; i < 100; ++i) each.square.set(i, 0);
    for (size_t i = 0; i < 100; ++i) each.mean.set(i, 0);
    const Parameter before = each;
    Call(DW_ADAM, model, {options}).run(executor);
    Call(DW_ADAM_ROLLBACK, model, {options}).run(executor);
    for (size_t i = 0; i < before.param.size(); ++i) {
      expect_near(each.param, i, before.param.at(i), "param");
      expect_near(each.mean, i, before.mean.at(i), "mean");
      expect_near(each.square, i, before.square.at(i), "square");
      expect(each.square.at(i) >= 0, "no negative square");
    }
  }
});

const Case kZeroDirection("Lion stays put when its direction is zero", [](const auto& executor) {
  Model model{Parameter(40, Types{})};
  const Model before = model;
  Call(DW_LION, model).run(executor);
  expect(model == before, "no change");
});

const Case kLambTail("LAMB without eps ignores lanes past the end", [](const auto& executor) {
  auto random = seeded(5);
  dw_options options = kOptions;
  options.eps = 0;
  check({Parameter(5, Types{}).randomize(random)}, {options}, executor);
});

}  // namespace
}  // namespace test
