// Tests of an optimizer call as a whole: bad arguments, threads and shared memory.
#include <cmath>
#include <functional>
#include <string>
#include <thread>

#include "model.h"

namespace test {
namespace {

Model mixed_sizes() {
  auto random = seeded(6);
  Model model;
  for (const size_t size : {70001U, 0U, 5U, 4096U, 33000U}) {
    model.emplace_back(size, Types{}).randomize(random);
  }
  return model;
}

struct Mistake {
  const char* named;
  int64_t rule;
  std::function<void(Call&)> make;
};

const Case kRefusals("a bad argument is named, and nothing changes", [](const auto& executor) {
  const std::vector<Mistake> mistakes{
      {.named = "rule", .rule = 99, .make = [](Call&) {}},
      {.named = "size", .rule = DW_ADAM, .make = [](Call& call) { call.rows.back().size = -1; }},
      {.named = "size",
       .rule = DW_ADAM,
       .make = [](Call& call) { call.rows.back().size = INT64_MAX; }},
      {.named = "param",
       .rule = DW_LION,
       .make = [](Call& call) { call.rows.back().param = nullptr; }},
      {.named = "grad",
       .rule = DW_LAMB,
       .make = [](Call& call) { call.rows.back().grad = nullptr; }},
      {.named = "mean",
       .rule = DW_LION,
       .make = [](Call& call) { call.rows.back().mean = nullptr; }},
      {.named = "square",
       .rule = DW_ADAGRAD,
       .make = [](Call& call) { call.rows.back().square = nullptr; }},
      {.named = "state_type",
       .rule = DW_ADAM,
       .make = [](Call& call) { call.rows.back().state_type = DW_BOOL; }},
      {.named = "group", .rule = DW_ADAM, .make = [](Call& call) { call.rows.back().group = 1; }},
      {.named = "step", .rule = DW_ADAM, .make = [](Call& call) { call.rows.back().step = 0; }},
      {.named = "lr",
       .rule = DW_ADAM,
       .make = [](Call& call) { call.groups[0].lr = std::nan(""); }},
      {.named = "lr", .rule = DW_LION, .make = [](Call& call) { call.groups[0].lr = 1e39; }},
      {.named = "beta1", .rule = DW_ADAM, .make = [](Call& call) { call.groups[0].beta1 = 1; }},
      {.named = "beta2", .rule = DW_LION, .make = [](Call& call) { call.groups[0].beta2 = -0.1; }},
      {.named = "beta1",
       .rule = DW_ADAM_ROLLBACK,
       .make = [](Call& call) { call.groups[0].beta1 = 0; }},
      {.named = "eps", .rule = DW_ADAGRAD, .make = [](Call& call) { call.groups[0].eps = -1; }},
      {.named = "weight_decay",
       .rule = DW_LAMB,
       .make = [](Call& call) { call.groups[0].weight_decay = -1; }},
      {.named = "grad_scale",
       .rule = DW_ADAM,
       .make = [](Call& call) { call.groups[0].grad_scale = HUGE_VAL; }},
      {.named = "max_coeff",
       .rule = DW_LAMB,
       .make = [](Call& call) { call.groups[0].max_trust = 0; }},
  };
  const Model before = mixed_sizes();
  for (const auto& [named, rule, make] : mistakes) {
    Model model = before;
    Call call(rule, model);
    make(call);
    expect(call.attempt(executor) == DW_BAD_ARGUMENT, named);
    expect(std::string(dw_last_error()).starts_with(named), named);
    expect(model == before, "no change");
  }
  expect(dw_optimizer_step(nullptr, &executor) == DW_BAD_ARGUMENT, "a null step refused");
});

const Case kMissingIsa("an instruction set that is missing is refused", Where::kCpu,
                       [](const auto& executor) {
                         dw_info info{};
                         dw_describe(&info);
                         Model model{Parameter(1, Types{})};
                         dw_executor other = executor;
                         for (other.isa = DW_ISA_SSE2; other.isa <= DW_ISA_NEON + 1; ++other.isa) {
                           const bool is_usable = (info.usable_isas & (1 << other.isa)) != 0;
                           expect((Call(DW_ADAM, model).attempt(other) == DW_OK) == is_usable,
                                  "only usable sets run");
                         }
                       });

const Case kThreadCounts(
    "the result does not depend on the threads", Where::kCpu, [](const auto& executor) {
      const Model before = mixed_sizes();
      for (const int64_t rule : kRules) {
        const auto stepped_on = [&](int32_t threads) {
          Model model = before;
          dw_executor changed = executor;
          changed.threads = threads;
          Call(rule, model).run(changed);
          return model;
        };
        const Model alone = stepped_on(1);
        expect(alone != before && stepped_on(2) == alone && stepped_on(7) == alone, "equal bits");
      }
    });

const Case kConcurrent("several threads may call at once", [](const auto& executor) {
  std::vector<Model> models(4, mixed_sizes());
  const auto train = [&](Model& model) {
    for (int step = 0; step < 3; ++step) Call(DW_ADAM, model).run(executor);
  };
  std::vector<std::thread> threads;
  for (size_t i = 1; i < models.size(); ++i) threads.emplace_back(train, std::ref(models[i]));
  for (auto& thread : threads) thread.join();
  train(models[0]);
  expect(std::ranges::count(models, models[0]) == 4, "equal bits");
});

const Case kSharedMemory("parameters that share memory take turns", [](const auto& executor) {
  auto random = seeded(7);
  const Model before(4, Parameter(40000, Types{}).randomize(random));
  for (const int64_t rule : {DW_ADAM, DW_LAMB}) {
    const auto tied = [&](Model& model) {
      Call call(rule, model);
      for (dw_parameter& row : call.rows) row.param = model[0].param.data();
      return call;
    };
    Model at_once = before;
    tied(at_once).run(executor);
    Model in_turn = before;
    for (size_t i = 0; i < before.size(); ++i) {
      Call call = tied(in_turn);
      call.rows = {call.rows[i]};
      call.run(executor);
    }
    expect(at_once == in_turn, "equal bits");
  }
});

}  // namespace
}  // namespace test
