// The entry points for single matmuls and a single attention.
#include "cpu/inference.h"

#include <algorithm>

#include "api/arrays.h"
#include "api/counters.h"
#include "api/matrices.h"
#include "api/steps.h"
#include "core/error.h"
#include "cpu/matmul.h"
#include "cuda/inference.h"
#include "cuda/matmul.h"

namespace dw {
namespace {

Matmul checked_matmul(const dw_matmul_job& given) {
  Matmul job{};
  job.rows = checked_count("rows", given.rows);
  job.inputs = given.matrix.inputs;
  job.matrices[0] = required_matrix("matrix", given.matrix, job.inputs);
  job.input = required_values("input", given.input);
  job.output = required_values("output", given.output);
  job.stride = job.outputs();
  checked_size("input or output", job.rows, std::max(job.inputs, job.outputs()));
  return job;
}

TransposedMatmul transposed(const Matmul& job) {
  const Matrix& matrix = job.matrices[0];
  if (matrix.weights.format != Format::kMinifloats || matrix.bias) {
    refuse("a transposed matmul takes only minifloats, and no bias");
  }
  return {.weights = matrix.weights.packed(),
          .rows = job.rows,
          .inputs = matrix.outputs,
          .outputs = job.inputs,
          .input = job.input,
          .output = job.output};
}

}  // namespace
}  // namespace dw

dw_status dw_matmul(const dw_matmul_job* job, const dw_executor* executor) {
  return dw::counted(job, executor, [&](bool on_cpu) {
    (on_cpu ? dw::cpu::matmul : dw::cuda::matmul)(dw::checked_matmul(*job), *executor);
  });
}

dw_status dw_transposed_matmul(const dw_matmul_job* job, const dw_executor* executor) {
  return dw::counted(job, executor, [&](bool on_cpu) {
    const dw::TransposedMatmul checked = dw::transposed(dw::checked_matmul(*job));
    (on_cpu ? dw::cpu::transposed_matmul : dw::cuda::transposed_matmul)(checked, *executor);
  });
}

dw_status dw_expand_matrix(const dw_expansion* job, const dw_executor* executor) {
  return dw::counted(job, executor, [&](bool on_cpu) {
    const dw::Matrix matrix = dw::required_matrix("matrix", job->matrix, job->matrix.inputs);
    const dw::Expansion checked{.weights = matrix.weights,
                                .outputs = matrix.outputs,
                                .output = dw::required_values("output", job->output)};
    (on_cpu ? dw::cpu::expand_matrix : dw::cuda::expand_matrix)(checked, *executor);
  });
}

dw_status dw_attend(const dw_attention* attention, const dw_executor* executor) {
  return dw::counted(attention, executor, [&](bool on_cpu) {
    const dw::Attention checked{.heads = dw::checked_heads(attention->heads),
                                .input = dw::required_values("input", attention->input),
                                .output = dw::required_values("output", attention->output)};
    const dw::Tokens tokens = dw::checked_tokens(attention->tokens);
    const dw::KvCache cache = dw::checked_kv_cache(attention->cache, checked.heads, tokens);
    (on_cpu ? dw::cpu::attend : dw::cuda::attend)(checked, tokens, cache, *executor);
  });
}
