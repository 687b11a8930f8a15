// Shares the work out among threads. No result depends on how.
#include "cpu/inference.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <vector>

#include "cpu/kernels/attention.h"
#include "cpu/kernels/product.h"
#include "cpu/kernels/rowwise.h"
#include "platform/threads.h"

namespace dw::cpu {
namespace {

// The fewest items that are worth a thread's while, if each has so many values.
int64_t grain_for(int64_t values) { return divide_up(8192, std::max<int64_t>(values, 1)); }

View rows_of(Values values, int64_t stride) { return {values, {0, 0, stride}, 1}; }

void stage(const Product& product, const StagedRows& rows, float* to, const dw_executor& executor) {
  Rowwise rowwise{};
  rowwise.shape = {1, 1, rows.count};
  rowwise.width = product.inputs;
  rowwise.function = product.norm.function;
  rowwise.eps = product.norm.eps;
  rowwise.output = rows_of({reinterpret_cast<char*>(to), Dtype::kFloat32}, rows.stride);
  const Values input = product.input.from(rows.first * product.inputs);
  rowwise.add({rows_of(input, product.inputs), 1, Role::kInput});
  if (product.norm.gain) rowwise.add({rows_of(product.norm.gain, 0), 1, Role::kGain});
  if (product.norm.shift) rowwise.add({rows_of(product.norm.shift, 0), 1, Role::kShift});
  map_rows(rowwise, executor);
}

// Passes are of equal size, in whole tiles of three, and their rows fit a core's second cache.
int64_t rows_per_pass(int64_t rows, int64_t floats_per_row) {
  const int64_t most = std::clamp<int64_t>((1 << 16) / floats_per_row, 18, kProductRows);
  return rows <= most ? rows : divide_up(rows, 3 * divide_up(rows, most)) * 3;
}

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

void fill_cache(const Attention& attention, const Tokens& tokens, const Cache& cache, RowIndex at) {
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

void multiply(const Product& product, const dw_executor& executor) {
  constexpr size_t kLine = 64;
  const auto kernel = with_isa(executor, [](auto isa) { return &multiply_columns<isa.value>; });
  const int64_t stride = divide_up(product.inputs, 16) * 16;
  const int64_t per_pass = rows_per_pass(product.rows, stride);
  const auto floats = static_cast<size_t>(stride * per_pass);
  std::vector<float> memory(floats + (kLine / sizeof(float)));
  void* start = memory.data();
  size_t space = memory.size() * sizeof(float);
  auto* const staged = static_cast<float*>(std::align(kLine, floats * sizeof(float), start, space));

  const int64_t grain = divide_up(grain_for(product.inputs), 4) * 4;
  for (int64_t first_row = 0; first_row < product.rows; first_row += per_pass) {
    const StagedRows rows{staged, stride, first_row, std::min(per_pass, product.rows - first_row)};
    stage(product, rows, staged, executor);
    platform::parallel_ranges(executor, product.outputs(), grain, [&](int64_t first, int64_t last) {
      kernel(product, rows, first, last);
    });
  }
}

// A task is one head of keys with all its queries, which then find the cache in the processor's.
// Where that would leave threads idle, the queries are tasks of their own.
void attend(const Attention& attention, const Tokens& tokens, const Cache& cache,
            const dw_executor& executor) {
  const auto kernel = with_isa(executor, [](auto isa) { return &attend_query<isa.value>; });
  const Heads heads = attention.heads;
  const int64_t key_heads = tokens.batch * heads.keys;
  const int64_t per_key = heads.queries / heads.keys * tokens.count;
  const auto fill = [&](int64_t index) {
    fill_cache(attention, tokens, cache, {index / heads.keys, index % heads.keys, 0});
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

void decode(const Decoding& decoding, const Tokens& tokens, const Cache* caches,
            const dw_executor& executor) {
  struct BackEnd {
    const Tokens& tokens;
    const Cache* next_cache;
    const dw_executor& executor;

    void multiply(const Product& product) const { cpu::multiply(product, executor); }
    void attend(const Attention& attention) {
      cpu::attend(attention, tokens, *next_cache++, executor);
    }
  } back_end{tokens, caches, executor};
  decoding.run(back_end);
}

}  // namespace dw::cpu
