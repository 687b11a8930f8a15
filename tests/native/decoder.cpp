// The double-precision reference for decoder layers: matmul, norms, RoPE and attention.
#include "decoder.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numbers>
#include <numeric>
#include <string>

#include "harness.h"

namespace test {
namespace {

constexpr int64_t kQueries = 4;
constexpr int64_t kInner = 37;
constexpr int64_t kMostNew = 12;

double at(const Doubles& values, int64_t index) { return values.at(static_cast<size_t>(index)); }

Doubles slice(const Doubles& values, int64_t index, int64_t size) {
  return {values.begin() + (index * size), values.begin() + ((index + 1) * size)};
}

void append(Doubles& to, const Doubles& more) { to.insert(to.end(), more.begin(), more.end()); }

// Applies `operation` element-wise. `right` repeats, and an empty one leaves `left` as it is.
template <class Operation>
Doubles combine(Doubles left, const Doubles& right, Operation operation) {
  for (size_t i = 0; i < left.size() && !right.empty(); ++i) {
    left[i] = operation(left[i], right[i % right.size()]);
  }
  return left;
}

double dot(const Doubles& a, const Doubles& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

double activated(int64_t function, double x) {
  if (function == DW_GELU) return x * std::erfc(-x / std::numbers::sqrt2) / 2;
  if (function == DW_RELU) return std::max(x, 0.0);
  if (function == DW_SILU) return x / (1 + std::exp(-x));
  const double inner = std::sqrt(2 / std::numbers::pi) * (x + (0.044715 * x * x * x));
  return function == DW_GELU_TANH ? x * (1 + std::tanh(inner)) / 2 : x;
}

Doubles normed(Store& store, const dw_norm& norm, const Doubles& row) {
  const Doubles plain = expected_function(norm.function, norm.eps, row);
  return combine(combine(plain, store.read(norm.gain), std::multiplies()), store.read(norm.shift),
                 std::plus());
}

Doubles with_rope(Store& store, const dw_tokens& tokens, int64_t row, const Doubles& head) {
  if (tokens.cos.values.data == nullptr) return head;
  const int64_t size = std::ssize(head);
  const Doubles cos = slice(store.read(tokens.cos.values), row, size);
  const Doubles sin = slice(store.read(tokens.sin.values), row, size);
  Doubles result;
  for (int64_t i = 0; i < size; ++i) {
    const double partner = i < size / 2 ? -at(head, i + (size / 2)) : at(head, i - (size / 2));
    result.push_back((at(head, i) * at(cos, i)) + (partner * at(sin, i)));
  }
  return result;
}

}  // namespace

dw_values Store::random(int64_t type, int64_t size, double spread, double centre) {
  const auto draw = [&] { return (static_cast<double>(random_() % 2001) / 1000) - 1; };
  if (type == DW_INT8) {
    auto& codes = codes_.emplace_back(static_cast<size_t>(size));
    for (int8_t& code : codes) code = static_cast<int8_t>(127 * draw());
    return {codes.data(), type};
  }
  // A random shift keeps kernels from counting on more than a value's own alignment.
  Array& array = floats_.emplace_back(static_cast<uint8_t>(type), size, random_() % 2);
  for (size_t i = 0; i < array.size(); ++i) array.set(i, centre + (spread * draw()));
  return {array.data(), type};
}

dw_matrix Store::matrix(int64_t type, int64_t outputs, int64_t inputs, bool has_bias) {
  const double spread = 2 / std::sqrt(inputs);
  const bool is_int8 = type == DW_INT8;
  return {
      .weights = random(type, outputs * inputs, spread),
      .scales = is_int8 ? random(DW_FLOAT16, outputs, spread / 500, spread / 127) : dw_values{},
      .bias = has_bias ? random(is_int8 ? int64_t{DW_FLOAT16} : type, outputs, 0.3) : dw_values{},
      .outputs = outputs,
      .inputs = inputs};
}

Doubles Store::read(dw_values values) {
  Doubles result;
  for (auto& codes : codes_) {
    if (codes.data() == values.data) result.assign(codes.begin(), codes.end());
  }
  for (Array& array : floats_) {
    for (size_t i = 0; array.data() == values.data && i < array.size(); ++i) {
      result.push_back(array.at(i));
    }
  }
  return result;
}

bool Store::stayed_in_bounds() const {
  return std::ranges::all_of(floats_, &Array::neighbours_untouched);
}

Doubles expected_matmul(Store& store, const dw_matrix& matrix, const Doubles& input) {
  const Doubles weights = store.read(matrix.weights);
  Doubles sums;
  for (int64_t row = 0; matrix.outputs != 0 && row < std::ssize(input) / matrix.inputs; ++row) {
    for (int64_t output = 0; output < matrix.outputs; ++output) {
      sums.push_back(dot(slice(input, row, matrix.inputs), slice(weights, output, matrix.inputs)));
    }
  }
  return combine(combine(sums, store.read(matrix.scales), std::multiplies()),
                 store.read(matrix.bias), std::plus());
}

Doubles expected_function(int64_t function, double eps, Doubles row) {
  const auto size = static_cast<double>(row.size());
  const auto sum = [&] { return std::accumulate(row.begin(), row.end(), 0.0); };
  if (function == DW_SOFTMAX) {
    for (double& x : row) x = std::exp(x);
    return combine(row, {sum()}, std::divides());
  }
  if (function == DW_LAYER_NORM) row = combine(row, {sum() / size}, std::minus());
  if (function >= DW_LAYER_NORM) {
    return combine(row, {std::sqrt((dot(row, row) / size) + eps)}, std::divides());
  }
  for (double& x : row) x = activated(function, x);
  return row;
}

void expect_close(const Doubles& actual, const Doubles& expected, double tolerance) {
  expect(!actual.empty() && actual.size() == expected.size(), "as many values");
  for (size_t i = 0; i < actual.size(); ++i) {
    if (std::abs(actual[i] - expected[i]) <= tolerance * (1 + std::abs(expected[i]))) continue;
    fail("value " + std::to_string(i) + " of " + std::to_string(actual.size()) + " is " +
         std::to_string(actual[i]) + ", not " + std::to_string(expected[i]));
  }
}

Decoder::Decoder(const Design& design)
    : design_(design), width_(kQueries * design.head_size), length_(design.past) {
  const bool is_llama = design.is_llama;
  const dw_heads heads{
      .queries = kQueries, .keys = is_llama ? 2 : kQueries, .size = design.head_size, .scale = 0.3};
  const int64_t key_width = heads.keys * heads.size;
  const auto matrix = [&](int64_t outputs, int64_t inputs) {
    return store.matrix(design.weight_type, outputs, inputs, !is_llama);
  };
  const auto norm = [&] {
    return dw_norm{.function = is_llama ? DW_RMS_NORM : DW_LAYER_NORM,
                   .eps = 0.01,
                   .gain = store.random(design.type, width_, 0.3, 1),
                   .shift = is_llama ? dw_values{} : store.random(design.type, width_, 0.3)};
  };
  for (int64_t index = 0; index < kLayers; ++index) {
    dw_layer& layer = layers.emplace_back();
    layer.attention_norm = norm();
    layer.qkv[0] = matrix(is_llama ? width_ : 3 * width_, width_);
    for (int i = 1; i < 3 && is_llama; ++i) layer.qkv[i] = matrix(key_width, width_);
    layer.heads = heads;
    layer.projection = matrix(width_, width_);
    layer.mlp_norm = norm();
    layer.activated = matrix(kInner, width_);
    if (is_llama) layer.linear = matrix(kInner, width_);
    layer.activation = is_llama ? DW_SILU : DW_GELU_TANH;
    layer.down = matrix(width_, kInner);
    const int64_t capacity = design.past + kMostNew;
    const auto half = [&] {
      return store.random(design.type, design.batch * capacity * key_width, 1).data;
    };
    caches.push_back({.keys = half(), .values = half(), .capacity = capacity});
  }
}

dw_decoding Decoder::prepare(int64_t count) {
  const int64_t rows = design_.batch * count;
  const int64_t total = length_ + count;
  int64_t bytes = 0;
  expect(dw_decode_workspace(layers.data(), rows, &bytes) == DW_OK, "a workspace's size");
  const dw_values fresh = store.random(design_.type, rows * width_, 1);
  if (count == count_) {
    const int64_t each = design_.type == DW_FLOAT32 ? 4 : 2;
    std::memcpy(input_.data, fresh.data, static_cast<size_t>(rows * width_ * each));
  } else {
    count_ = count;
    input_ = fresh;
    outputs_ = store.random(design_.type, kLayers * rows * width_, 0);
    workspace_ = Doubles(static_cast<size_t>(bytes / 8));
  }

  dw_tokens tokens{};
  tokens.batch = design_.batch;
  tokens.count = count;
  tokens.past = length_;
  tokens.is_causal = 1;
  tokens.cache_type = design_.type;
  tokens.mask = {store.random(DW_FLOAT32, design_.batch * total, 2), {total, 0, 0, 1}};
  for (dw_view* angles : {&tokens.cos, &tokens.sin}) {
    const int64_t size = design_.head_size;
    if (design_.is_llama)
      *angles = {store.random(design_.type, rows * size, 1), {count * size, 0, size, 1}};
  }
  return {.tokens = tokens,
          .layers = layers.data(),
          .caches = caches.data(),
          .layer_count = kLayers,
          .input = input_,
          .outputs = outputs_,
          .workspace = workspace_.data(),
          .workspace_bytes = bytes};
}

void Decoder::check(const dw_decoding& step, const dw_executor& executor) {
  if (dw_decode(&step, &executor) != DW_OK) fail(dw_last_error());
  const Doubles outputs = store.read(step.outputs);
  Doubles input = store.read(step.input);
  for (size_t index = 0; index < layers.size(); ++index) {
    const Doubles output = slice(outputs, static_cast<int64_t>(index), std::ssize(input));
    const double rounding = spacing(1, static_cast<uint8_t>(design_.type));
    expect_close(output, expected_layer(index, step.tokens, input), 2e-5 + rounding);
    input = output;
  }
  expect(store.stayed_in_bounds(), "no stray writes");
  length_ += step.tokens.count;
}

// Returns a layer's expected output. It checks the new keys and values, and then attends to the KV
// cache as the library rounded it.
Doubles Decoder::expected_layer(size_t index, const dw_tokens& tokens, const Doubles& input) {
  const dw_layer& layer = layers[index];
  const dw_heads heads = layer.heads;
  const Doubles keys = store.read({caches[index].keys, design_.type});
  const Doubles values = store.read({caches[index].values, design_.type});
  const double tolerance = 2e-5 + spacing(1, static_cast<uint8_t>(design_.type));
  Doubles output;
  for (int64_t row = 0; row < tokens.batch * tokens.count; ++row) {
    const int64_t sequence = row / tokens.count;
    const int64_t position = tokens.past + (row % tokens.count);
    const Doubles x = slice(input, row, width_);
    const Doubles mask =
        slice(store.read(tokens.mask.values), sequence, tokens.past + tokens.count);
    Doubles qkv;
    for (const dw_matrix& matrix : layer.qkv) {
      append(qkv, expected_matmul(store, matrix, normed(store, layer.attention_norm, x)));
    }
    const auto head = [&](int64_t which) { return slice(qkv, which, heads.size); };

    Doubles context;
    for (int64_t query = 0; query < heads.queries; ++query) {
      const int64_t key = query / (heads.queries / heads.keys);
      const auto cached = [&](const Doubles& half, int64_t place) {
        return slice(half, (((sequence * heads.keys) + key) * caches[index].capacity) + place,
                     heads.size);
      };
      expect_close(cached(keys, position), with_rope(store, tokens, row, head(heads.queries + key)),
                   tolerance);
      expect_close(cached(values, position), head(heads.queries + heads.keys + key), tolerance);
      const Doubles asked = with_rope(store, tokens, row, head(query));
      Doubles scores;
      for (int64_t place = 0; place <= position; ++place) {
        scores.push_back((heads.scale * dot(asked, cached(keys, place))) + at(mask, place));
      }
      const Doubles shares = expected_function(DW_SOFTMAX, 0, scores);
      Doubles sum(asked.size());
      for (int64_t place = 0; place <= position; ++place) {
        sum = combine(sum, combine(cached(values, place), {at(shares, place)}, std::multiplies()),
                      std::plus());
      }
      append(context, sum);
    }

    const Doubles middle =
        combine(expected_matmul(store, layer.projection, context), x, std::plus());
    const Doubles y = normed(store, layer.mlp_norm, middle);
    const Doubles inner =
        combine(expected_function(layer.activation, 0, expected_matmul(store, layer.activated, y)),
                expected_matmul(store, layer.linear, y), std::multiplies());
    append(output, combine(expected_matmul(store, layer.down, inner), middle, std::plus()));
  }
  return output;
}

}  // namespace test
