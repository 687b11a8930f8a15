// Random arrays and matrices, and a double-precision reference for the inference kernels.
#pragma once

#include <cstdint>
#include <deque>
#include <random>
#include <vector>

#include "arrays.h"
#include "deepwheel_inference.h"

namespace test {

using Doubles = std::vector<double>;

// Returns the `index`th run of `size` values.
Doubles slice(const Doubles& values, int64_t index, int64_t size);
double dot(const Doubles& a, const Doubles& b);

// Applies `operation` element-wise. `right` repeats, and an empty one leaves `left` as it is.
template <class Operation>
Doubles combine(Doubles left, const Doubles& right, Operation operation) {
  for (size_t i = 0; i < left.size() && !right.empty(); ++i) {
    left[i] = operation(left[i], right[i % right.size()]);
  }
  return left;
}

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

}  // namespace test
