// Spreads row-wise operations, matmuls and attention over threads. No result depends on the split.
#include "cpu/inference.h"

#include <cstring>

#include "cpu/kernels/attention.h"
#include "cpu/kernels/matmul.h"
#include "cpu/kernels/rowwise.h"
#include "cpu/matmul_input.h"
#include "platform/threads.h"

namespace dw::cpu {
namespace {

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
  const int32_t size = attention.heads.size;
  if (tokens.old_keys) {
    copy_past(tokens.old_keys, attention.keys(tokens, cache, at), at, tokens.past, size);
    copy_past(tokens.old_values, attention.values(tokens, cache, at), at, tokens.past, size);
  }
  for (; at.inner < tokens.count; ++at.inner) {
    for (int32_t column = 0; column < size; ++column) attention.store(tokens, cache, at, column);
  }
}

}  // namespace

void map_rows(const Rowwise& rowwise, const dw_executor& executor) {
  const auto kernel = with_isa(executor, [](auto isa) { return &map_row_range<isa.value>; });
  platform::parallel_ranges(executor, rowwise.rows(), grain_for(rowwise.width),
                            [&](int64_t first, int64_t last) { kernel(rowwise, first, last); });
}

void backward_rows(const Backward& call, const dw_executor& executor) {
  const auto kernel = with_isa(executor, [](auto isa) { return &backward_task<isa.value>; });
  const int64_t grain = grain_for(call.rows_per_task * call.width);
  platform::parallel_ranges(executor, call.tasks(), grain, [&](int64_t first, int64_t last) {
    for (int64_t task = first; task < last; ++task) kernel(call, task);
  });
}

void matmul(const Matmul& job, const dw_executor& executor) {
  const auto kernel = with_isa(executor, [](auto isa) { return &matmul_columns<isa.value>; });
  const int64_t grain = divide_up(grain_for(job.inputs), 4) * 4;
  const MatmulInput input{
      .values = job.input, .rows = job.rows, .width = job.inputs, .norm = job.norm};
  for_each_pass(input, executor, [&](const InputRows& rows) {
    platform::parallel_ranges(executor, job.outputs(), grain,
                              [&](int64_t first, int64_t last) { kernel(job, rows, first, last); });
  });
}

// A task is one key head with all its queries, which then find that head's KV cache in the
// processor's cache. Where that would leave threads idle, each query is a task of its own.
void attend(const Attention& attention, const Tokens& tokens, const KvCache& cache,
            const dw_executor& executor) {
  const auto kernel = with_isa(executor, [](auto isa) { return &attend_query<isa.value>; });
  const Heads heads = attention.heads;
  const int64_t key_heads = tokens.batch * heads.keys;
  const int64_t per_key = heads.queries / heads.keys * tokens.count;
  const auto fill = [&](int64_t index) {
    fill_kv_cache(attention, tokens, cache, {index / heads.keys, index % heads.keys, 0});
  };
  const auto ask = [&](int64_t index) {
    const int64_t head = index / tokens.count;
    kernel(attention, tokens, cache,
           {head / heads.queries, head % heads.queries, index % tokens.count});
  };
  if (per_key == 1 || key_heads >= int64_t{4} * executor.threads) {
    platform::parallel_for(executor, key_heads, [&](int64_t index) {
      fill(index);
      for (int64_t query = 0; query < per_key; ++query) ask((index * per_key) + query);
    });
  } else {
    platform::parallel_for(executor, key_heads, fill);
    platform::parallel_for(executor, key_heads * per_key, ask);
  }
}

void decode(const Decoding& decoding, const Tokens& tokens, const KvCache* caches,
            const dw_executor& executor) {
  struct BackEnd {
    const Tokens& tokens;
    const KvCache* next_cache;
    const dw_executor& executor;

    void matmul(const Matmul& job) const { cpu::matmul(job, executor); }
    void attend(const Attention& attention) {
      cpu::attend(attention, tokens, *next_cache++, executor);
    }
  } back_end{.tokens = tokens, .next_cache = caches, .executor = executor};
  decoding.run(back_end);
}

}  // namespace dw::cpu
