// Random decoder layers, the call that runs them, and what it should give in double precision.
#pragma once

#include <cstdint>
#include <deque>
#include <random>
#include <vector>

#include "arrays.h"
#include "deepwheel.h"

namespace test {

using Doubles = std::vector<double>;

// Owns arrays, and remembers their exact values.
class Store {
 public:
  explicit Store(uint32_t seed) : random_(seed) {}

  // The type may be DW_INT8.
  dw_values random(int64_t type, int64_t size, double spread, double centre = 0);
  dw_matrix matrix(int64_t type, int64_t outputs, int64_t inputs, bool has_bias);

  // What an array holds now. Empty for one that is absent.
  [[nodiscard]] Doubles read(dw_values values);
  [[nodiscard]] bool stayed_in_bounds() const;

 private:
  std::mt19937 random_;
  std::deque<Array> floats_;
  std::deque<std::vector<int8_t>> codes_;
};

Doubles expected_matmul(Store& store, const dw_matrix& matrix, const Doubles& input);
Doubles expected_function(int64_t function, double eps, Doubles row);
void expect_close(const Doubles& actual, const Doubles& expected, double tolerance);

struct Design {
  bool is_llama;
  int64_t type;
  int64_t weight_type;
  int64_t batch;
  int64_t head_size;
  int64_t past = 0;  // of random keys and values
};

class Decoder {
 public:
  static constexpr int64_t kLayers = 2;

  explicit Decoder(const Design& design);

  // New random input for so many tokens of each sequence, always at the same address.
  dw_decoding prepare(int64_t count);

  // Runs it, and compares every layer's output.
  void check(const dw_decoding& step, const dw_executor& executor);

  Store store{7};
  std::vector<dw_layer> layers;
  std::vector<dw_kv_cache> caches;

 private:
  Doubles expected_layer(size_t index, const dw_tokens& tokens, const Doubles& input);

  Design design_;
  int64_t width_;
  int64_t length_;
  dw_values input_{};
  dw_values outputs_{};
  int64_t count_ = 0;
  std::vector<double> workspace_;
};

}  // namespace test
