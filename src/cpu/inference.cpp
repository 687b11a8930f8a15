// Spreads row-wise operations, attention and programs over threads. No result depends on the split.
#include "cpu/inference.h"

#include <algorithm>
#include <cstring>

#include "core/sizes.h"
#include "cpu/kernels/attention.h"
#include "cpu/kernels/rowwise.h"
#include "cpu/matmul.h"
#include "platform/memory.h"
#include "platform/threads.h"

namespace dw::cpu {
namespace {

// Below this many multiplications, it costs more to hand a thread a step than the thread saves.
constexpr int64_t kSmallStep = 1 << 14;

// Copies one head's old keys or values into the KV cache.
void copy_past(const View& old, Values to, RowIndex head, int64_t past, int64_t size) {
  const auto bytes = static_cast<size_t>(size * bytes_of(to.type));
  if (old.strides.inner == size) {
    std::memcpy(to.data, old.row(head).data, bytes * static_cast<size_t>(past));
    return;
  }
  for (; head.inner < past; ++head.inner) {
    std::memcpy(to.from(head.inner * size).data, old.row(head).data, bytes);
  }
}

// Writes one key head's part of the KV cache: the old keys and values, if given, and the new ones.
void fill_kv_cache(const Attention& attention, const Tokens& tokens, const KvCache& cache,
                   RowIndex at) {
  if (attention.heads.layout == Layout::kQueriesOnly) return;
  const int32_t size = attention.heads.size;
  if (cache.old_keys != nullptr) {
    copy_past(tokens.old(cache.old_keys), attention.keys(tokens, cache, at), at, tokens.past, size);
    copy_past(tokens.old(cache.old_values), attention.values(tokens, cache, at), at, tokens.past,
              size);
  }
  for (; at.inner < tokens.count; ++at.inner) {
    const NewEntry entry = attention.entry(tokens, cache, at, OneThread{});
    for (int32_t column = 0; column < size; ++column) entry.store(column);
  }
}

// The kernels of one instruction set.
struct Kernels {
  void (*map_rows)(const Rowwise&, int64_t, int64_t);
  void (*attend)(const Attention&, const Tokens&, const KvCache&, RowIndex);
  void (*attend_block)(const Attention&, const Tokens&, const KvCache&, RowIndex);
};

Kernels kernels_for(const dw_executor& executor) {
  return with_isa(executor, [](auto isa) {
    return Kernels{.map_rows = &map_row_range<isa.value>,
                   .attend = &attend_query<isa.value>,
                   .attend_block = &attend_block<isa.value>};
  });
}

// One thread's back end for Program::run_steps().
struct BackEnd {
  platform::Team& team;
  const Kernels& kernels;
  const Multiplier* multiplier = nullptr;
  float* scratch = nullptr;
  const Run* run = nullptr;

  void map_rows(const Rowwise& job) const {
    team.share(job.rows(), grain_for(job.width),
               [&](int64_t first, int64_t last) { kernels.map_rows(job, first, last); });
  }

  void matmul(const Matmul& job) const { multiplier->run(job, team, scratch); }

  void attend(const Attention& attention, size_t number) const {
    const KvCache& cache = run->caches[number];
    attend(attention, run->tokens[static_cast<size_t>(cache.tokens)], cache);
  }

  // A task is one key head with all its queries, which then find that head's KV cache in the
  // processor's cache. Where that would leave threads idle, each query is a task of its own, and so
  // is each block of a prompt's queries.
  void attend(const Attention& attention, const Tokens& tokens, const KvCache& cache) const {
    const Heads& heads = attention.heads;
    const int64_t key_heads = tokens.batch * heads.keys;
    const int64_t per_key = heads.queries / heads.keys * tokens.count;
    const auto fill = [&](int64_t index) {
      fill_kv_cache(attention, tokens, cache, {index / heads.keys, index % heads.keys, 0});
    };
    const auto ask = [&](int64_t index) {
      const int64_t head = index / tokens.count;
      kernels.attend(attention, tokens, cache,
                     {head / heads.queries, head % heads.queries, index % tokens.count});
    };
    if (per_key >= kManyQueries) {
      const int64_t blocks = divide_up(per_key, kBlockQueries);
      each(key_heads, fill);
      each(key_heads * blocks, [&](int64_t index) {
        const int64_t key = index / blocks;
        kernels.attend_block(attention, tokens, cache,
                             {key / heads.keys, key % heads.keys, index % blocks * kBlockQueries});
      });
    } else if (per_key == 1 || key_heads >= 4 * team.size()) {
      each(key_heads, [&](int64_t index) {
        fill(index);
        for (int64_t query = 0; query < per_key; ++query) ask((index * per_key) + query);
      });
    } else {
      each(key_heads, fill);
      each(key_heads * per_key, ask);
    }
  }

 private:
  template <class Task>
  void each(int64_t count, const Task& task) const {
    team.share(count, 1, [&](int64_t first, int64_t last) {
      for (int64_t index = first; index < last; ++index) task(index);
    });
  }
};

}  // namespace

void map_rows(const Rowwise& rowwise, const dw_executor& executor) {
  const Kernels kernels = kernels_for(executor);
  platform::parallel_ranges(
      executor, rowwise.rows(), grain_for(rowwise.width),
      [&](int64_t first, int64_t last) { kernels.map_rows(rowwise, first, last); });
}

void backward_rows(const Backward& call, const dw_executor& executor) {
  const auto kernel = with_isa(executor, [](auto isa) { return &backward_task<isa.value>; });
  const int64_t grain = grain_for(call.rows_per_task * call.width);
  platform::parallel_ranges(executor, call.tasks(), grain, [&](int64_t first, int64_t last) {
    for (int64_t task = first; task < last; ++task) kernel(call, task);
  });
}

void attend(const Attention& attention, const Tokens& tokens, const KvCache& cache,
            const dw_executor& executor) {
  const Kernels kernels = kernels_for(executor);
  platform::as_team(executor, false, [&](platform::Team& team) {
    BackEnd{.team = team, .kernels = kernels}.attend(attention, tokens, cache);
  });
}

int64_t scratch_per_row(const Program& program) {
  int64_t most = 0;
  for (const Step& step : program.steps()) {
    const MatmulInput widest{.width = step.matmul.inputs, .method = Method::kIntegerDots};
    most = std::max(most, widest.stride());
  }
  return most;
}

// NOLINTNEXTLINE(readability-non-const-parameter): the back end writes to it.
void run_program(const Program& program, const Run& run, float* scratch,
                 const dw_executor& executor) {
  const Kernels kernels = kernels_for(executor);
  const bool is_small = std::ranges::all_of(program.steps(), [&](const Step& step) {
    const bool is_attention = step.kind == StepKind::kAttend;
    const int64_t depth =
        is_attention ? run.tokens[0].past + run.tokens[0].count : step.matmul.inputs;
    return depth * step.width < kSmallStep / run.rows();
  });
  const Multiplier multiplier(executor, run.input.type);
  platform::prefer_huge_pages(run.buffers.data, program.floats_per_row() * run.rows() * 4);
  platform::as_team(executor, is_small, [&](platform::Team& team) {
    const BackEnd back_end{.team = team,
                           .kernels = kernels,
                           .multiplier = &multiplier,
                           .scratch = scratch,
                           .run = &run};
    back_end.map_rows(program.copy_in(run));
    program.run_steps(back_end, run);
    back_end.map_rows(program.copy_out(run));
  });
}

}  // namespace dw::cpu
