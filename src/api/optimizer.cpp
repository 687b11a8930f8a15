// The entry points for an optimizer step: argument checks, and dispatch by rule and device.
#include "cpu/optimizer.h"

#include <algorithm>
#include <cstdint>
#include <span>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "api/arrays.h"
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

int64_t checked_length(int64_t size) {
  if (size < 0 || size > kMaxSize) {
    refuse("size is " + std::to_string(size) + ", but must be between 0 and 2^40");
  }
  return size;
}

template <class T>
T* present(const char* name, T* data, int64_t size) {
  if (data == nullptr && size > 0) refuse(std::string(name) + " has no memory");
  return data;
}

char* writable(const char* name, void* data, int64_t size) {
  return static_cast<char*>(present(name, data, size));
}

MomentBlock* checked_blocks(const char* name, void* data, int64_t size) {
  if (size == 0) return nullptr;
  return reinterpret_cast<MomentBlock*>(aligned(name, data, alignof(MomentBlock)));
}

// `position` is that of the parameter's first value within its group.
template <class Rule>
Operands checked_operands(const dw_parameter& given, const dw_options& options, uint32_t position) {
  const int64_t size = checked_length(given.size);
  const bool has_blocks = std::is_same_v<Rule, Adam> && given.state_type == DW_INT8;
  const bool is_stochastic = (options.flags & DW_STOCHASTIC) != 0;
  const bool is_copy_only = (options.flags & DW_COPY_ONLY) != 0;
  if (is_stochastic && !kMayBeStochastic<Rule>) refuse("this rule has no stochastic rounding");
  if (is_copy_only && (given.param_type != DW_FLOAT32 || has_blocks)) {
    refuse("a step that only writes the copy needs float32 parameters, and no 8-bit moments");
  }
  if (has_blocks) checked_blocks("mean", given.mean, size);
  const Rounding rounding{.is_stochastic = true, .seed = static_cast<uint32_t>(options.seed)};
  return {
      .param = writable("param", given.param, size),
      .grad = static_cast<const char*>(present("grad", given.grad, size)),
      .mean = Rule::kHasMean ? writable("mean", given.mean, size) : nullptr,
      .square = Rule::kHasSquare && !has_blocks ? writable("square", given.square, size) : nullptr,
      .copy = static_cast<char*>(given.copy),
      .size = size,
      .noise = rounding.key_of(given.step) + static_cast<uint32_t>(options.position) + position,
      .param_type = checked_type("param_type", given.param_type),
      .grad_type = checked_type("grad_type", given.grad_type),
      .state_type = has_blocks ? Dtype::kInt8 : checked_type("state_type", given.state_type),
      .copy_type = checked_type("copy_type", given.copy_type),
      .is_stochastic =
          is_stochastic && (given.param_type == DW_BFLOAT16 || given.state_type == DW_BFLOAT16),
      .is_copy_only = is_copy_only,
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
  std::vector<uint32_t> positions(groups.size());
  for (const dw_parameter& given : parameters) {
    if (given.group < 0 || given.group >= step.group_count) refuse("group is out of range");
    const bool same_rule =
        previous != nullptr && previous->group == given.group && previous->step == given.step;
    const auto group = static_cast<size_t>(given.group);
    const Rule rule = same_rule ? updates.back().rule : make_rule<Rule>(groups[group], given.step);
    updates.push_back({rule, checked_operands<Rule>(given, groups[group], positions[group])});
    positions[group] += static_cast<uint32_t>(given.size);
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
    for (const auto& each : updates) {
      check_alignment(each.operands);
      if (each.operands.is_copy_only) refuse("a step that only writes the copy needs the CPU");
    }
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

void require_cpu(const void* job, const dw_executor* executor) {
  if (job == nullptr || executor == nullptr) refuse("the arguments or the executor are null");
  if (executor->gpu != DW_CPU) refuse("this call runs only on the CPU");
}

dw_status convert_moments(const dw_moments* given, const dw_executor* executor, auto convert) {
  return guarded([&] {
    require_cpu(given, executor);
    const int64_t size = checked_length(given->size);
    convert(
        cpu::Moments{
            .blocks = checked_blocks("blocks", given->blocks, size),
            .mean = writable("mean", given->mean, size),
            .square = writable("square", given->square, size),
            .size = size,
            .rounding = {.is_stochastic = given->seed >= 0,
                         .seed = scrambled(static_cast<uint32_t>(given->seed))},
        },
        *executor);
  });
}

}  // namespace
}  // namespace dw

static_assert(DW_BLOCK_BYTES == sizeof(dw::MomentBlock) && DW_BLOCK_VALUES == dw::kValuesInBlock);

dw_status dw_pack_moments(const dw_moments* moments, const dw_executor* executor) {
  return dw::convert_moments(moments, executor, dw::cpu::pack);
}

dw_status dw_unpack_moments(const dw_moments* moments, const dw_executor* executor) {
  return dw::convert_moments(moments, executor, dw::cpu::unpack);
}

dw_status dw_add_gradient(const dw_gradient_sum* job, const dw_executor* executor,
                          double* squares) {
  return dw::guarded([&] {
    dw::require_cpu(job, executor);
    if (squares == nullptr) dw::refuse("squares is null");
    *squares = 0;
    if (dw::checked_length(job->size) == 0) return;
    const dw::Values sum = dw::required_values("sum", job->sum);
    const dw::Values grad = dw::optional_values("grad", job->grad);
    *squares = dw::cpu::add_gradient(
        {.sum = sum, .grad = grad, .size = job->size, .adds = job->adds != 0}, *executor);
    ++dw::optimizer_calls;
  });
}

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
