// Argument checks for a program's steps: their matrices, norms, heads, tokens and KV caches.
#include "api/steps.h"

#include <algorithm>
#include <cmath>
#include <string>

#include "api/arrays.h"
#include "api/matrices.h"
#include "core/error.h"
#include "core/sizes.h"

namespace dw {
namespace {

static_assert(kMaxHeadSize == DW_MAX_HEAD_SIZE && kNoBuffer == DW_NO_BUFFER &&
              static_cast<int>(Layout::kQueriesOnly) == DW_QUERIES_ONLY &&
              static_cast<int>(StepKind::kRows) == DW_ROWS);

constexpr int64_t kMaxHeads = 1 << 16;
constexpr int64_t kMaxSteps = 1 << 16;

Matrix optional_matrix(const char* name, const dw_matrix& given, int64_t inputs) {
  return given.outputs == 0 ? Matrix{} : required_matrix(name, given, inputs);
}

Norm optional_norm(const dw_norm& given) {
  if (given.function == DW_IDENTITY) return {};
  return {.function = static_cast<Function>(
              checked_count("a norm", given.function, DW_LAYER_NORM, DW_RMS_NORM)),
          .eps = checked_eps(given.eps),
          .gain_offset = static_cast<float>(given.gain_offset),
          .gain = required_values("a norm's gain", given.gain),
          .shift = optional_values("a norm's shift", given.shift)};
}

Matmul checked_matmul(const dw_program_step& given, int64_t inputs) {
  Matmul job{};
  job.inputs = inputs;
  job.norm = optional_norm(given.norm);
  job.matrices[0] = required_matrix("a matrix", given.matrices[0], inputs);
  for (int i = 1; i < kMatrices; ++i) {
    job.matrices[i] = optional_matrix("a matrix", given.matrices[i], inputs);
  }
  job.stride = job.outputs();
  job.linear = optional_matrix("linear", given.linear, inputs);
  job.activation = static_cast<Function>(checked_count("activation", given.activation, 0, DW_SILU));
  if (job.linear.outputs == 0) return job;
  require_equal("linear", "outputs", job.linear.outputs, job.outputs());
  if (job.matrices[0].outputs != job.outputs() ||
      !job.linear.weights.is_like(job.matrices[0].weights)) {
    refuse("linear needs one matrix of its own format beside it");
  }
  return job;
}

// Checks a step, given the widths of the buffers so far.
Step checked_step(const dw_program_step& given, const std::vector<int64_t>& widths) {
  const int64_t most = std::ssize(widths) - 1;
  Step step{};
  step.kind = static_cast<StepKind>(checked_count("kind", given.kind, DW_MATMUL, DW_ROWS));
  step.input = checked_count("input", given.input, 0, most);
  step.residual = checked_count("residual", given.residual, kNoBuffer, most);
  step.is_output = given.is_output != 0;
  const int64_t inputs = widths[static_cast<size_t>(step.input)];
  if (step.kind == StepKind::kMatmul) {
    step.matmul = checked_matmul(given, inputs);
    step.width = checked_count("outputs", step.matmul.outputs());
  } else if (step.kind == StepKind::kAttend) {
    step.heads = checked_heads(given.heads);
    step.width = step.heads.output_width();
    require_equal("attention's input", "columns", inputs, step.heads.input_width());
    if (step.residual != kNoBuffer || given.norm.function != DW_IDENTITY) {
      refuse("attention takes no residual and no norm of its input");
    }
  } else {
    step.matmul.norm = optional_norm(given.norm);
    step.width = inputs;
  }
  if (step.residual != kNoBuffer) {
    require_equal("a residual", "columns", widths[static_cast<size_t>(step.residual)], step.width);
  }
  if (step.is_output) require_equal("an output", "columns", step.width, widths[0]);
  return step;
}

}  // namespace

float checked_eps(double eps) {
  if (!std::isfinite(eps) || eps < 0)
    refuse("eps is " + std::to_string(eps) + ", but must be 0 or more");
  return static_cast<float>(eps);
}

Heads checked_heads(const dw_heads& given) {
  const Heads heads{
      .queries = static_cast<int32_t>(checked_count("heads", given.queries, 1, kMaxHeads)),
      .keys = static_cast<int32_t>(checked_count("heads of keys", given.keys, 1, kMaxHeads)),
      .size = static_cast<int32_t>(checked_count("head size", given.size, 1, kMaxHeadSize)),
      .window = static_cast<int32_t>(checked_count("window", given.window, 0)),
      .scale = static_cast<float>(given.scale),
      .soft_cap = static_cast<float>(given.soft_cap),
      .layout = static_cast<Layout>(checked_count("layout", given.layout, 0, DW_QUERIES_ONLY)),
      .rotates_pairs = given.rotates_pairs != 0,
      .query_norm = optional_norm(given.query_norm),
      .key_norm = optional_norm(given.key_norm)};
  if (heads.queries % heads.keys != 0) refuse("the heads of keys do not divide those of queries");
  if (heads.layout == Layout::kByHead && heads.queries != heads.keys) {
    refuse("an input that goes by head needs as many heads of keys as of queries");
  }
  if (!std::isfinite(heads.scale) || !std::isfinite(heads.soft_cap)) {
    refuse("the scale or the soft cap of the scores is not finite");
  }
  return heads;
}

Tokens checked_tokens(const dw_tokens& given) {
  for (const int64_t stride : given.old_strides) checked_count("a stride", stride, 0, kMaxSize);
  const Tokens tokens{
      .batch = checked_count("batch", given.batch),
      .count = checked_count("count", given.count),
      .past = checked_count("past", given.past, 0),
      .rotary_size =
          static_cast<int32_t>(checked_count("rotary_size", given.rotary_size, 0, kMaxHeadSize)),
      .is_causal = given.is_causal != 0,
      .cache_type = checked_dtype("cache_type", given.cache_type),
      .mask = optional_view("mask", given.mask, Holds::kFloatsOrBool),
      .cos = optional_dense_rows("cos", given.cos),
      .sin = optional_dense_rows("sin", given.sin),
      .old_strides = {given.old_strides[0], given.old_strides[1], given.old_strides[2]}};
  const bool is_rotary = tokens.rotary_size != 0;
  if (!tokens.cos == is_rotary || !tokens.sin == is_rotary) {
    refuse("rotary_size, cos and sin go together");
  }
  if (tokens.rotary_size % 2 != 0) refuse("RoPE needs an even number of columns");
  return tokens;
}

KvCache checked_kv_cache(const dw_kv_cache& given, const Heads& heads, const Tokens& tokens) {
  if (given.keys == nullptr || given.values == nullptr) refuse("the cache has no memory");
  if ((given.old_keys == nullptr) != (given.old_values == nullptr)) {
    refuse("old_keys and old_values go together");
  }
  checked_count("rotary_size", tokens.rotary_size, 0, heads.size);
  const int64_t appended = heads.layout == Layout::kQueriesOnly ? 0 : tokens.count;
  checked_count("capacity", given.capacity, tokens.past + appended);
  checked_size("the cache", tokens.batch * given.capacity, int64_t{heads.keys} * heads.size);
  checked_size("input", tokens.rows(), heads.input_width());
  return {.keys = static_cast<char*>(given.keys),
          .values = static_cast<char*>(given.values),
          .capacity = given.capacity,
          .old_keys = static_cast<char*>(given.old_keys),
          .old_values = static_cast<char*>(given.old_values),
          .tokens = given.tokens};
}

std::vector<Step> checked_steps(const dw_program_source& source) {
  checked_count("step_count", source.step_count, 1, kMaxSteps);
  if (source.steps == nullptr) refuse("steps is null");
  std::vector<int64_t> widths{checked_count("width", source.width)};
  std::vector<Step> steps;
  for (int64_t i = 0; i < source.step_count; ++i) {
    widths.push_back(steps.emplace_back(checked_step(source.steps[i], widths)).width);
  }
  if (std::ranges::none_of(steps, &Step::is_output)) refuse("no step is an output");
  return steps;
}

}  // namespace dw
