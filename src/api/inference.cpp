// The entry points for a single matmul and a single attention.
#include "cpu/inference.h"

#include <algorithm>

#include "api/arrays.h"
#include "api/counters.h"
#include "api/steps.h"
#include "cuda/inference.h"

dw_status dw_matmul(const dw_matmul_job* job, const dw_executor* executor) {
  return dw::counted(job, executor, [&](bool on_cpu) {
    dw::Matmul checked{};
    checked.rows = dw::checked_count("rows", job->rows);
    checked.inputs = job->matrix.inputs;
    checked.matrices[0] = dw::required_matrix("matrix", job->matrix, checked.inputs);
    checked.input = dw::required_values("input", job->input);
    checked.output = dw::required_values("output", job->output);
    dw::checked_size("input or output", checked.rows, std::max(checked.inputs, checked.outputs()));
    (on_cpu ? dw::cpu::matmul : dw::cuda::matmul)(checked, *executor);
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
