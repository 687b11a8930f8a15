// Random decoder layers, the dw_decode call that runs them, and a double-precision reference.
#pragma once

#include <cstdint>
#include <deque>
#include <random>
#include <vector>

#include "arrays.h"
#include "deepwheel.h"

namespace test {

using Doubles = std::vector<double>;

// A set of random test arrays, which owns them and reads back their exact values.
class Store {
 public:
  explicit Store(uint32_t seed) : random_(seed) {}

  // Makes an array of values within `spread` of `centre`. DW_INT8 gives codes from -127 to 127.
  dw_values random(int64_t type, int64_t size, double spread, double centre = 0);
  dw_matrix matrix(int64_t type, int64_t outputs, int64_t inputs, bool has_bias);

  // Returns what an array holds now, or nothing for one that is absent.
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

// The architecture (GPT-2 or Llama), types and sizes of a test decoder.
struct Design {
  bool is_llama;
  int64_t type;
  int64_t weight_type;
  int64_t batch;
  int64_t head_size;
  int64_t past = 0;  // positions of random keys and values that the KV cache starts with
};

// A stack of random layers with their KV caches.
class Decoder {
 public:
  static constexpr int64_t kLayers = 2;

  explicit Decoder(const Design& design);

  // Returns a step with new random input for `count` tokens of each sequence. Its arrays keep their
  // addresses while `count` stays the same.
  dw_decoding prepare(int64_t count);

  // Runs the step, and compares every layer's output with the reference.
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
