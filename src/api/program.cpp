// The entry points for programs.
#include "math/program.h"

#include <array>
#include <memory_resource>
#include <vector>

#include "api/arrays.h"
#include "api/counters.h"
#include "api/steps.h"
#include "core/sizes.h"
#include "cpu/inference.h"
#include "cuda/inference.h"

// A workspace holds what a GPU stores of a run, then the buffers, then the CPU's scratch.
struct dw_program {
  explicit dw_program(const dw_program_source& source)
      : program(dw::checked_steps(source), source.width),
        stored_bytes(dw::divide_up(dw::cuda::stored_bytes(program), kLine) * kLine),
        floats_per_row(program.floats_per_row() + dw::cpu::scratch_per_row(program)) {}

  [[nodiscard]] int64_t workspace_bytes(int64_t rows) const {
    dw::checked_count("rows", rows);
    return stored_bytes + (dw::checked_size("the workspace", rows, floats_per_row) * 4);
  }

  static constexpr int64_t kLine = 64;

  dw::Program program;
  int64_t stored_bytes;
  int64_t floats_per_row;
  dw::cuda::Replays replays;
};

namespace dw {
namespace {

std::pmr::vector<Tokens> checked_tokens(const dw_run& given, std::pmr::memory_resource& memory) {
  checked_count("token_count", given.token_count, 1, given.cache_count);
  std::pmr::vector<Tokens> all(&memory);
  all.reserve(static_cast<size_t>(given.token_count));
  for (int64_t i = 0; i < given.token_count; ++i) {
    const Tokens& tokens = all.emplace_back(dw::checked_tokens(given.tokens[i]));
    if (tokens.batch != all[0].batch || tokens.count != all[0].count) {
      refuse("the tokens differ in batch or count");
    }
  }
  return all;
}

std::pmr::vector<KvCache> checked_caches(const dw_run& given,
                                         const std::pmr::vector<Tokens>& tokens) {
  std::pmr::vector<KvCache> all(tokens.get_allocator());
  all.reserve(static_cast<size_t>(given.cache_count));
  for (const Step& step : given.program->program.steps()) {
    if (step.kind != StepKind::kAttend) continue;
    const dw_kv_cache& cache = given.caches[all.size()];
    const int64_t index = checked_count("a cache's tokens", cache.tokens, 0, given.token_count - 1);
    all.push_back(checked_kv_cache(cache, step.heads, tokens[static_cast<size_t>(index)]));
  }
  return all;
}

void run_program(const dw_run& given, const dw_executor& executor) {
  if (given.program == nullptr || given.tokens == nullptr || given.caches == nullptr) {
    refuse("program, tokens or caches is null");
  }
  dw_program& owner = *given.program;
  const Program& program = owner.program;
  checked_count("cache_count", given.cache_count, program.cache_count(), program.cache_count());
  std::array<std::byte, 8192> stack;  // NOLINT(*-member-init): enough for 128 layers
  std::pmr::monotonic_buffer_resource memory(stack.data(), stack.size());
  const std::pmr::vector<Tokens> tokens = checked_tokens(given, memory);
  const std::pmr::vector<KvCache> caches = checked_caches(given, tokens);
  auto* const workspace = static_cast<char*>(given.workspace);
  if (workspace == nullptr || reinterpret_cast<uintptr_t>(workspace) % dw_program::kLine != 0) {
    refuse("workspace is null, or not aligned to 64 bytes");
  }
  if (given.workspace_bytes < owner.workspace_bytes(tokens[0].rows())) {
    refuse("workspace is too small");
  }
  const Run run{.tokens = tokens,
                .caches = caches,
                .input = required_values("input", given.input),
                .outputs = required_values("outputs", given.outputs),
                .buffers = {workspace + owner.stored_bytes, Dtype::kFloat32}};

  if (executor.gpu == DW_CPU) {
    const Values scratch = run.buffers.from(program.floats_per_row() * run.rows());
    cpu::run_program(program, run, reinterpret_cast<float*>(scratch.data), executor);
  } else if (given.may_replay != 0 && owner.replays.run(program, run, workspace, executor)) {
    ++graph_replays;
  } else {
    cuda::run_program(program, run, workspace, executor);
  }
}

}  // namespace
}  // namespace dw

dw_status dw_program_create(const dw_program_source* source, dw_program** program) {
  return dw::guarded([&] {
    if (source == nullptr || program == nullptr) dw::refuse("source or program is null");
    *program = new dw_program(*source);
  });
}

void dw_program_destroy(dw_program* program) { delete program; }

dw_status dw_program_workspace(const dw_program* program, int64_t rows, int64_t* bytes) {
  return dw::guarded([&] {
    if (program == nullptr || bytes == nullptr) dw::refuse("program or bytes is null");
    *bytes = program->workspace_bytes(rows);
  });
}

dw_status dw_program_run(const dw_run* run, const dw_executor* executor) {
  return dw::counted(run, executor, [&](bool /*on_cpu*/) { dw::run_program(*run, *executor); });
}
