#include "stack.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "harness.h"

namespace test {
namespace {

constexpr int64_t kQueries = 4;
constexpr int64_t kEncoded = 9;

double at(const Doubles& values, int64_t index) { return values.at(static_cast<size_t>(index)); }

void append(Doubles& to, const Doubles& more) { to.insert(to.end(), more.begin(), more.end()); }

Doubles normed(Store& store, const dw_norm& norm, const Doubles& row) {
  const Doubles plain = expected_function(norm.function, norm.eps, row);
  const Doubles gain = combine(store.read(norm.gain), {norm.gain_offset}, std::plus());
  return combine(combine(plain, gain, std::multiplies()), store.read(norm.shift), std::plus());
}

// Turns each pair of columns as a point in the plane.
Doubles with_rope(Store& store, const dw_tokens& tokens, bool in_pairs, int64_t row, Doubles head) {
  const int64_t half = tokens.rotary_size / 2;
  const int64_t angles = in_pairs ? half : 2 * half;
  const Doubles cos = slice(store.read(tokens.cos.values), row, angles);
  const Doubles sin = slice(store.read(tokens.sin.values), row, angles);
  for (int64_t i = 0; i < half; ++i) {
    double& x = head.at(static_cast<size_t>(in_pairs ? 2 * i : i));
    double& y = head.at(static_cast<size_t>(in_pairs ? (2 * i) + 1 : i + half));
    const int64_t second = in_pairs ? i : i + half;
    const double turned = (x * at(cos, i)) - (y * at(sin, i));
    y = (y * at(cos, second)) + (x * at(sin, second));
    x = turned;
  }
  return head;
}

double capped(double score, double cap) { return cap == 0 ? score : cap * std::tanh(score / cap); }

Doubles expected_product(Store& store, const dw_program_step& step, const Doubles& x) {
  Doubles sums;
  for (const dw_matrix& matrix : step.matrices) append(sums, expected_matmul(store, matrix, x));
  return combine(expected_function(step.activation, 0, sums),
                 expected_matmul(store, step.linear, x), std::multiplies());
}

}  // namespace

Stack::Stack(const Design& design)
    : store(7, design.is_aligned),
      design_(design),
      is_gated_(design.style == Style::kLlama || design.style == Style::kGemma),
      width_(kQueries * design.head_size),
      key_heads_(is_gated_ ? 2 : kQueries),
      length_(design.past) {
  int64_t x = 0;
  for (int64_t layer = 0; layer < design.layers; ++layer) {
    dw_heads heads{.queries = kQueries, .keys = key_heads_, .size = design.head_size, .scale = 0.3};
    if (design.style == Style::kGemma) {
      heads.soft_cap = 1.5;
      heads.window = layer == 0 ? 2 + (design.past / 2) : 0;
      heads.query_norm = norm(heads.size);
      heads.key_norm = norm(heads.size);
    } else if (design.style == Style::kGptJ) {
      heads.layout = DW_QKV_BY_HEAD;
      heads.rotates_pairs = 1;
    }
    x = add_attention(heads, x);
    if (design.style == Style::kWhisper) {
      heads.layout = DW_QUERIES_ONLY;
      x = add_attention(heads, x);
    }
    x = add_mlp(x);
    steps.back().is_output = 1;
  }
}

int64_t Stack::add(dw_program_step step, int64_t input, int64_t residual) {
  step.input = input;
  step.residual = residual;
  steps.push_back(step);
  return std::ssize(steps);
}

// Ends one half of a layer with a matmul and the residual.
int64_t Stack::add_half(const dw_matrix& matrix, int64_t input, int64_t residual) {
  const dw_program_step product{.kind = DW_MATMUL, .matrices = {matrix}};
  if (design_.style != Style::kGemma) return add(product, input, residual);
  return add({.kind = DW_ROWS, .norm = norm(width_)}, add(product, input), residual);
}

int64_t Stack::add_attention(const dw_heads& heads, int64_t x) {
  const bool is_cross = heads.layout == DW_QUERIES_ONLY;
  dw_program_step qkv{.kind = DW_MATMUL, .norm = norm(width_)};
  qkv.matrices[0] = matrix(is_gated_ || is_cross ? width_ : 3 * width_, width_);
  for (int i = 1; i < 3 && is_gated_; ++i) {
    qkv.matrices[i] = matrix(heads.keys * heads.size, width_);
  }
  const int64_t capacity = is_cross ? kEncoded : design_.past + design_.room;
  caches.push_back({.keys = cache_memory(capacity),
                    .values = cache_memory(capacity),
                    .capacity = capacity,
                    .tokens = is_cross ? 1 : 0});
  const int64_t context = add({.kind = DW_ATTEND, .heads = heads}, add(qkv, x));
  return add_half(matrix(width_, width_), context, x);
}

int64_t Stack::add_mlp(int64_t x) {
  const int64_t width = design_.is_aligned ? 64 : 37;
  const int64_t inner = add({.kind = DW_MATMUL,
                             .norm = norm(width_),
                             .matrices = {matrix(width, width_)},
                             .linear = is_gated_ ? matrix(width, width_) : dw_matrix{},
                             .activation = is_gated_ ? DW_SILU : DW_GELU_TANH},
                            x);
  return add_half(matrix(width_, width), inner, x);
}

dw_matrix Stack::matrix(int64_t outputs, int64_t inputs) {
  return store.matrix(design_.weight_type, outputs, inputs, !is_gated_);
}

dw_norm Stack::norm(int64_t width) {
  const double offset = design_.style == Style::kGemma ? 1 : 0;
  return {.function = is_gated_ ? DW_RMS_NORM : DW_LAYER_NORM,
          .eps = 0.01,
          .gain_offset = offset,
          .gain = store.random(design_.type, width, 0.3, 1 - offset),
          .shift = is_gated_ ? dw_values{} : store.random(design_.type, width, 0.3)};
}

void* Stack::cache_memory(int64_t capacity) {
  const int64_t size = design_.batch * key_heads_ * capacity * design_.head_size;
  return store.random(design_.type, size, 1).data;
}

dw_status Stack::create() {
  const dw_program_source source{
      .steps = steps.data(), .step_count = std::ssize(steps), .width = width_};
  dw_program* created = nullptr;
  const dw_status status = dw_program_create(&source, &created);
  program.reset(created);
  return status;
}

dw_run Stack::prepare(int64_t count, bool moves) {
  if (!program && create() != DW_OK) fail(dw_last_error());
  const int64_t rows = design_.batch * count;
  const int64_t size = design_.head_size;
  const int64_t capacity = caches[0].capacity;
  const int64_t total = length_ + count;
  dw_tokens own{.batch = design_.batch,
                .count = count,
                .past = length_,
                .is_causal = 1,
                .cache_type = design_.type,
                .mask = {store.random(DW_FLOAT32, design_.batch * total, 2), {total, 0, 0, 1}},
                .old_strides = {key_heads_ * capacity * size, capacity * size, size}};
  if (is_gated_ || design_.style == Style::kGptJ) {
    own.rotary_size = is_gated_ ? size : size - 2;
    const int64_t width = is_gated_ ? size : own.rotary_size / 2;
    for (dw_view* angles : {&own.cos, &own.sin}) {
      *angles = {store.random(design_.type, rows * width, 1), {count * width, 0, width, 1}};
    }
  }
  tokens = {own};
  if (design_.style == Style::kWhisper) {
    tokens.push_back(
        {.batch = design_.batch, .count = count, .past = kEncoded, .cache_type = design_.type});
  }
  for (dw_kv_cache& cache : caches) {
    const bool is_moved = moves && cache.tokens == 0;
    cache.old_keys = is_moved ? std::exchange(cache.keys, cache_memory(capacity)) : nullptr;
    cache.old_values = is_moved ? std::exchange(cache.values, cache_memory(capacity)) : nullptr;
  }

  int64_t bytes = 0;
  expect(dw_program_workspace(program.get(), rows, &bytes) == DW_OK, "a workspace's size");
  // Every byte of a NaN, so that reading what no step wrote shows.
  workspace_.assign(static_cast<size_t>(bytes + 64), static_cast<char>(-1));
  return {
      .program = program.get(),
      .tokens = tokens.data(),
      .token_count = std::ssize(tokens),
      .caches = caches.data(),
      .cache_count = std::ssize(caches),
      .input = store.random(design_.type, rows * width_, 1),
      .outputs = store.random(design_.type, design_.layers * rows * width_, 0),
      .workspace = workspace_.data() + 64 - (reinterpret_cast<uintptr_t>(workspace_.data()) % 64),
      .workspace_bytes = bytes};
}

void Stack::check(const dw_run& run, const dw_executor& executor) {
  if (dw_program_run(&run, &executor) != DW_OK) fail(dw_last_error());
  const Doubles outputs = store.read(run.outputs);
  const int64_t rows = design_.batch * tokens[0].count;
  for (int64_t row = 0; row < rows; ++row) {
    Doubles actual;
    for (int64_t layer = 0; layer < design_.layers; ++layer) {
      append(actual, slice(outputs, (layer * rows) + row, width_));
    }
    expect_close(actual, expected_row(row, slice(store.read(run.input), row, width_)), tolerance());
  }
  expect(store.stayed_in_bounds(), "no stray writes");
  length_ += tokens[0].count;
}

double Stack::tolerance() const {
  // For many rows of bfloat16, a matmul may round its input to that type too.
  const bool may_round = design_.weight_type == DW_BFLOAT16 && tokens[0].count > 3;
  const double input = design_.weight_type == DW_INT4 ? 3e-2 : 1e-4;  // A CPU rounds it to 8 bits.
  return input + ((may_round ? 3 : 1) * spacing(1, static_cast<uint8_t>(design_.type)));
}

// Returns every layer's expected output for one token.
Doubles Stack::expected_row(int64_t row, Doubles input) {
  std::vector<Doubles> buffers{std::move(input)};
  Doubles outputs;
  size_t cache = 0;
  for (const dw_program_step& step : steps) {
    Doubles x = normed(store, step.norm, buffers.at(static_cast<size_t>(step.input)));
    if (step.kind == DW_MATMUL) x = expected_product(store, step, x);
    if (step.kind == DW_ATTEND) x = expected_attention(step.heads, caches.at(cache++), row, x);
    if (step.residual != DW_NO_BUFFER) {
      x = combine(x, buffers.at(static_cast<size_t>(step.residual)), std::plus());
    }
    if (step.is_output != 0) append(outputs, x);
    buffers.push_back(x);
  }
  return outputs;
}

// Checks the token's keys and values in the KV cache, and then attends to the cache as the library
// rounded it, but to the old one for the positions that have moved.
Doubles Stack::expected_attention(const dw_heads& heads, const dw_kv_cache& cache, int64_t row,
                                  const Doubles& input) {
  const dw_tokens& given = tokens.at(static_cast<size_t>(cache.tokens));
  const bool is_cross = heads.layout == DW_QUERIES_ONLY;
  const bool is_by_head = heads.layout == DW_QKV_BY_HEAD;
  const int64_t sequence = row / given.count;
  const int64_t last = is_cross ? given.past - 1 : given.past + (row % given.count);
  const int64_t first = heads.window == 0 ? 0 : std::max<int64_t>(last + 1 - heads.window, 0);
  const auto read = [&](void* data) { return store.read({data, design_.type}); };
  const std::array<Doubles, 4> halves{read(cache.keys), read(cache.values), read(cache.old_keys),
                                      read(cache.old_values)};
  const Doubles mask = store.read(given.mask.values);
  const auto turned = [&](const dw_norm& norm, int64_t which) {
    const Doubles head = normed(store, norm, slice(input, which, heads.size));
    return with_rope(store, given, heads.rotates_pairs != 0, row, head);
  };

  Doubles context;
  for (int64_t query = 0; query < heads.queries; ++query) {
    const int64_t key = query / (heads.queries / heads.keys);
    const auto cached = [&](size_t half, int64_t place) {
      const bool has_moved = cache.old_keys != nullptr && place < given.past;
      const int64_t index = (((sequence * heads.keys) + key) * cache.capacity) + place;
      return slice(halves.at(half + (has_moved ? 2 : 0)), index, heads.size);
    };
    if (!is_cross) {
      const int64_t own_key = is_by_head ? (3 * key) + 1 : heads.queries + key;
      const int64_t own_value = own_key + (is_by_head ? 1 : heads.keys);
      expect_close(cached(0, last), turned(heads.key_norm, own_key), tolerance());
      expect_close(cached(1, last), slice(input, own_value, heads.size), tolerance());
    }
    const Doubles asked = turned(heads.query_norm, is_by_head ? 3 * query : query);
    Doubles scores;
    for (int64_t place = first; place <= last; ++place) {
      const double score = capped(heads.scale * dot(asked, cached(0, place)), heads.soft_cap);
      scores.push_back(score +
                       (is_cross ? 0 : at(mask, (sequence * given.mask.strides[0]) + place)));
    }
    const Doubles shares = expected_function(DW_SOFTMAX, 0, scores);
    Doubles sum(asked.size());
    for (int64_t place = first; place <= last; ++place) {
      const Doubles part =
          combine(cached(1, place), {at(shares, place - first)}, std::multiplies());
      sum = combine(sum, part, std::plus());
    }
    append(context, sum);
  }
  return context;
}

}  // namespace test
