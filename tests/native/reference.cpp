// The double-precision reference for matmul, activations, norms and softmax.
#include "reference.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>
#include <string>
#include <utility>

#include "harness.h"

namespace test {
namespace {

double activated(int64_t function, double x) {
  if (function == DW_GELU) return x * std::erfc(-x / std::numbers::sqrt2) / 2;
  if (function == DW_RELU) return std::max(x, 0.0);
  if (function == DW_SILU) return x / (1 + std::exp(-x));
  const double inner = std::sqrt(2 / std::numbers::pi) * (x + (0.044715 * x * x * x));
  return function == DW_GELU_TANH ? x * (1 + std::tanh(inner)) / 2 : x;
}

int64_t padded_width(int64_t type, int64_t inputs) {
  return type == DW_INT4 ? (inputs + 31) / 32 * 32 : inputs;
}

}  // namespace

Doubles slice(const Doubles& values, int64_t index, int64_t size) {
  return {values.begin() + (index * size), values.begin() + ((index + 1) * size)};
}

double dot(const Doubles& a, const Doubles& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

dw_values Store::random(int64_t type, int64_t size, double spread, double centre) {
  const auto draw = [&] { return (static_cast<double>(random_() % 2001) / 1000) - 1; };
  if (type == DW_INT8) {
    auto& codes = codes_.emplace_back(static_cast<size_t>(size));
    for (int8_t& code : codes) code = static_cast<int8_t>(random_());
    return {codes.data(), type};
  }
  Array& array =
      floats_.emplace_back(static_cast<uint8_t>(type), size, is_aligned_ ? 0 : random_() % 2);
  for (size_t i = 0; i < array.size(); ++i) array.set(i, centre + (spread * draw()));
  return {array.data(), type};
}

dw_matrix Store::matrix(int64_t type, int64_t outputs, int64_t inputs, bool has_bias,
                        int64_t group_size) {
  const double spread = 2 / std::sqrt(inputs);
  dw_matrix made{.outputs = outputs, .inputs = inputs};
  if (has_bias) made.bias = random(type < DW_INT8 ? type : int64_t{DW_FLOAT16}, outputs, 0.3);
  if (type < DW_INT8) {
    made.weights = random(type, outputs * inputs, spread);
    return made;
  }
  const int64_t row = padded_width(type, inputs);
  made.weights = {random(DW_INT8, outputs * row / (type == DW_INT4 ? 2 : 1), 0).data, type};
  made.group_size = group_size == 0 ? row : group_size;
  made.scales = random((outputs + 1) % 3, outputs * row / made.group_size,
                       spread / (type == DW_INT4 ? 8 : 128));
  return made;
}

void Store::write(dw_values values, const Doubles& given) {
  for (Array& array : floats_) {
    for (size_t i = 0; array.data() == values.data && i < array.size(); ++i)
      array.set(i, given.at(i));
  }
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

Doubles expected_weights(Store& store, const dw_matrix& matrix) {
  Doubles codes = store.read(matrix.weights);
  const Doubles scales = store.read(matrix.scales);
  if (scales.empty()) return codes;
  if (matrix.weights.type == DW_INT4) {
    for (const double byte : std::exchange(codes, {})) {
      const double both = byte < 0 ? byte + 256 : byte;
      codes.insert(codes.end(), {std::fmod(both, 16) - 8, std::floor(both / 16) - 8});
    }
  }
  Doubles weights;
  for (int64_t i = 0; i < std::ssize(codes); ++i) {
    if (i % padded_width(matrix.weights.type, matrix.inputs) >= matrix.inputs) continue;
    weights.push_back(codes[static_cast<size_t>(i)] *
                      scales.at(static_cast<size_t>(i / matrix.group_size)));
  }
  return weights;
}

Doubles expected_matmul(Store& store, const dw_matrix& matrix, const Doubles& input) {
  const Doubles weights = expected_weights(store, matrix);
  Doubles sums;
  for (int64_t row = 0; matrix.outputs != 0 && row < std::ssize(input) / matrix.inputs; ++row) {
    for (int64_t output = 0; output < matrix.outputs; ++output) {
      sums.push_back(dot(slice(input, row, matrix.inputs), slice(weights, output, matrix.inputs)));
    }
  }
  return combine(sums, store.read(matrix.bias), std::plus());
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

}  // namespace test
