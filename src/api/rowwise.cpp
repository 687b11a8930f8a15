// The entry points for row-wise operations and their backward pass.
#include "cuda/rowwise.h"

#include <algorithm>
#include <cmath>
#include <string>

#include "api/arrays.h"
#include "api/counters.h"
#include "api/steps.h"
#include "cpu/inference.h"

namespace dw {
namespace {

static_assert(static_cast<int>(Function::kSoftmax) == DW_SOFTMAX &&
              static_cast<int>(Role::kShiftGain) == DW_SHIFT_GAIN && kMaxTerms == DW_MAX_TERMS);

Dropout checked_dropout(const dw_dropout& given) {
  if (std::isnan(given.ratio) || given.ratio < 0 || given.ratio > 1) {
    refuse("the dropout ratio is " + std::to_string(given.ratio) + ", but must be between 0 and 1");
  }
  const double scale = given.ratio < 1 ? 1 / (1 - given.ratio) : 0;
  const double threshold = std::min(std::ceil(given.ratio * 0x1p31), 0x1p31 - 1);
  return {.noise = {.is_stochastic = true, .seed = static_cast<uint32_t>(given.seed)},
          .threshold = static_cast<uint32_t>(threshold),
          .scale = static_cast<float>(scale)};
}

Rowwise checked_rowwise(const dw_rowwise& given, bool on_cpu) {
  int64_t size = 1;
  for (const int64_t each : given.shape)
    size = checked_size("output", size, checked_count("shape", each));
  Rowwise rowwise{};
  rowwise.shape = {given.shape[0], given.shape[1], given.shape[2]};
  rowwise.width = given.shape[3];
  rowwise.function =
      static_cast<Function>(checked_count("function", given.function, 0, DW_SOFTMAX));
  rowwise.eps = checked_eps(given.eps);
  rowwise.gain_offset = static_cast<float>(given.gain_offset);
  rowwise.dropout = checked_dropout(given.dropout);
  required_values("output", given.output.values);
  rowwise.output = optional_dense_rows("output", given.output);
  rowwise.input_sum = optional_dense_rows("input_sum", given.input_sum);
  checked_count("term_count", given.term_count, 1, kMaxTerms);
  if (given.terms == nullptr) refuse("terms is null");
  for (int64_t i = 0; i < given.term_count; ++i) {
    const dw_term& term = given.terms[i];
    required_values("a term", term.view.values);
    checked_count("a term's last stride", term.view.strides[3], 0, on_cpu ? 1 : 2);
    rowwise.add({.view = optional_view("a term", term.view),
                 .factor = static_cast<float>(term.factor),
                 .role = static_cast<Role>(checked_count("role", term.role, 0, DW_SHIFT_GAIN))});
  }
  if (!rowwise.has(Role::kInput)) refuse("no term is an input");
  return rowwise;
}

Backward checked_backward(const dw_backward& given) {
  Backward call{};
  call.rows = checked_count("rows", given.rows);
  call.width = checked_count("width", given.width);
  call.rows_per_task = checked_count("rows_per_task", given.rows_per_task);
  checked_size("the gradient", call.rows, call.width);
  const int64_t function = given.function;
  if (function != DW_IDENTITY && function != DW_GELU_TANH && function != DW_LAYER_NORM &&
      function != DW_SOFTMAX) {
    refuse("function " + std::to_string(function) + " has no backward form");
  }
  call.function = static_cast<Function>(function);
  call.eps = checked_eps(given.eps);
  call.dropout = checked_dropout(given.dropout);
  call.type = checked_dtype("the gradient", given.type);
  const auto array = [](const char* name, void* data, bool is_required) {
    if (is_required && data == nullptr) refuse(std::string(name) + " has no memory");
    return static_cast<char*>(data);
  };
  call.gradient = array("gradient", given.gradient, true);
  call.input = array("input", given.input, function != DW_IDENTITY);
  call.bias = array("bias", given.bias, false);
  call.gain = array("gain", given.gain, function == DW_LAYER_NORM);
  call.carried = array("carried", given.carried, false);
  call.output = array("output", given.output, true);
  call.sums = array("sums", given.sums, false);
  if (function == DW_SOFTMAX &&
      (call.bias != nullptr || call.carried != nullptr || call.sums != nullptr)) {
    refuse("softmax takes no bias, carried or sums");
  }
  return call;
}

}  // namespace
}  // namespace dw

dw_status dw_map_rows(const dw_rowwise* rowwise, const dw_executor* executor) {
  return dw::counted(rowwise, executor, [&](bool on_cpu) {
    const auto run = on_cpu ? dw::cpu::map_rows : dw::cuda::map_rows;
    run(dw::checked_rowwise(*rowwise, on_cpu), *executor);
  });
}

dw_status dw_backward_rows(const dw_backward* backward, const dw_executor* executor) {
  return dw::counted(backward, executor, [&](bool on_cpu) {
    const auto run = on_cpu ? dw::cpu::backward_rows : dw::cuda::backward_rows;
    run(dw::checked_backward(*backward), *executor);
  });
}
