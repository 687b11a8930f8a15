// The entry points for an optimizer step: argument checks, and dispatch by rule and device.
#include "cpu/optimizer.h"

#include <algorithm>
#include <cstdint>
#include <span>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "api/counters.h"
#include "api/rules.h"
#include "api/status.h"
#include "core/sizes.h"
#include "cuda/optimizer.h"

namespace dw {
namespace {

static_assert(static_cast<int>(Dtype::kFloat16) == DW_FLOAT16 &&
              static_cast<int>(Dtype::kBfloat16) == DW_BFLOAT16);

template <class T>
std::span<const T> checked_array(const char* name, const T* items, int64_t count) {
  if (count < 0 || count > INT32_MAX || (count > 0 && items == nullptr)) {
    refuse(std::string(name) + " is not an array of 0 to 2^31 - 1 items");
  }
  return {items, static_cast<size_t>(count)};
}

Dtype checked_type(const char* name, uint8_t type) {
  if (type > DW_BFLOAT16) refuse(std::string(name) + " is not float32, float16 or bfloat16");
  return static_cast<Dtype>(type);
}

template <class Rule>
Operands checked_operands(const dw_parameter& given) {
  if (given.size < 0 || given.size > kMaxSize) {
    refuse("size is " + std::to_string(given.size) + ", but must be between 0 and 2^40");
  }
  const auto present = [&](const char* name, auto* data) {
    if (data == nullptr && given.size > 0) refuse(std::string(name) + " has no memory");
    return data;
  };
  return {
      .param = static_cast<char*>(present("param", given.param)),
      .grad = static_cast<const char*>(present("grad", given.grad)),
      .mean = Rule::kHasMean ? static_cast<char*>(present("mean", given.mean)) : nullptr,
      .square = Rule::kHasSquare ? static_cast<char*>(present("square", given.square)) : nullptr,
      .copy = static_cast<char*>(given.copy),
      .size = given.size,
      .param_type = checked_type("param_type", given.param_type),
      .grad_type = checked_type("grad_type", given.grad_type),
      .state_type = checked_type("state_type", given.state_type),
      .copy_type = checked_type("copy_type", given.copy_type),
  };
}

// Checks a step's parameters, and pairs each with its rule's coefficients.
template <class Rule>
std::vector<Update<Rule>> checked_updates(const dw_step& step) {
  const auto parameters = checked_array("parameters", step.parameters, step.parameter_count);
  const auto groups = checked_array("groups", step.groups, step.group_count);
  std::vector<Update<Rule>> updates;
  updates.reserve(parameters.size());
  const dw_parameter* previous = nullptr;
  for (const dw_parameter& given : parameters) {
    if (given.group < 0 || given.group >= step.group_count) refuse("group is out of range");
    const bool same_rule =
        previous != nullptr && previous->group == given.group && previous->step == given.step;
    const Rule rule = same_rule
                          ? updates.back().rule
                          : make_rule<Rule>(groups[static_cast<size_t>(given.group)], given.step);
    updates.push_back({rule, checked_operands<Rule>(given)});
    previous = &given;
  }
  return updates;
}

// Returns whether any two parameters share memory, as tied weights do. Updating those in parallel
// would lose some of the writes.
template <class Rule>
bool params_overlap(std::span<const Update<Rule>> updates) {
  std::vector<std::pair<uintptr_t, uintptr_t>> ranges;
  ranges.reserve(updates.size());
  for (const auto& [rule, operands] : updates) {
    const auto start = reinterpret_cast<uintptr_t>(operands.param);
    const auto bytes = static_cast<uintptr_t>(operands.size * bytes_of(operands.param_type));
    if (bytes > 0) ranges.emplace_back(start, start + bytes);
  }
  std::ranges::sort(ranges);
  const auto overlap = [](const auto& low, const auto& high) { return high.first < low.second; };
  return std::ranges::adjacent_find(ranges, overlap) != ranges.end();
}

// Refuses arrays that are misaligned for their type.
// On a GPU a misaligned access ends CUDA for the whole process.
void check_alignment(const Operands& at) {
  const auto check = [](const char* name, const char* array, Dtype type) {
    if (reinterpret_cast<uintptr_t>(array) % static_cast<uintptr_t>(bytes_of(type)) != 0) {
      refuse(std::string(name) + " is not aligned for its type");
    }
  };
  check("param", at.param, at.param_type);
  check("grad", at.grad, at.grad_type);
  check("mean", at.mean, at.state_type);
  check("square", at.square, at.state_type);
  check("copy", at.copy, at.copy_type);
}

// Runs the updates on the CPU or the GPU. `first` is the index of updates[0] in the step.
template <class Rule>
void update(std::span<const Update<Rule>> updates, size_t first, const dw_step& step,
            const dw_executor& executor) {
  const bool is_cpu = executor.gpu == DW_CPU;
  if constexpr (std::is_same_v<Rule, Lamb>) {
    if (step.trust == nullptr) refuse("trust has no memory");
    if (is_cpu) {
      cpu::update(updates, step.trust + first, executor);
    } else {
      if (step.workspace == nullptr) refuse("workspace has no memory");
      cuda::update(updates, step.trust + first, step.workspace, executor);
    }
  } else if (is_cpu) {
    cpu::update(updates, executor);
  } else if constexpr (std::is_same_v<Rule, Adam> || std::is_same_v<Rule, Lion>) {
    cuda::update(updates, executor);
  } else {
    refuse("rule runs only on the CPU");
  }
}

template <class Rule>
void run(const dw_step& step, const dw_executor& executor) {
  const auto checked = checked_updates<Rule>(step);
  const std::span updates(checked);
  if (executor.gpu != DW_CPU) {
    for (const auto& each : updates) check_alignment(each.operands);
  }
  const size_t together = params_overlap(updates) ? 1 : updates.size();
  for (size_t first = 0; first < updates.size(); first += together) {
    update(updates.subspan(first, together), first, step, executor);
  }
}

void dispatch(const dw_step& step, const dw_executor& executor) {
  switch (step.rule) {
    case DW_ADAM: run<Adam>(step, executor); break;
    case DW_ADAM_ROLLBACK: run<AdamRollback>(step, executor); break;
    case DW_ADAGRAD: run<Adagrad>(step, executor); break;
    case DW_LION: run<Lion>(step, executor); break;
    case DW_LAMB: run<Lamb>(step, executor); break;
    default: refuse("rule " + std::to_string(step.rule) + " is unknown");
  }
}

}  // namespace
}  // namespace dw

int64_t dw_optimizer_workspace(const dw_parameter* parameters, int64_t count) {
  int64_t bytes = 8;  // never empty, so that it has an address
  for (int64_t i = 0; parameters != nullptr && i < count; ++i) {
    bytes += dw::cuda::workspace_bytes(std::clamp<int64_t>(parameters[i].size, 0, dw::kMaxSize));
  }
  return bytes;
}

dw_status dw_optimizer_step(const dw_step* step, const dw_executor* executor) {
  return dw::guarded([&] {
    if (step == nullptr || executor == nullptr) dw::refuse("step or executor is null");
    dw::dispatch(*step, *executor);
    ++dw::optimizer_calls;
  });
}
