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
  // Unless `is_aligned`, an array of floats may have no more than a value's own alignment.
  explicit Store(uint32_t seed, bool is_aligned = false) : random_(seed), is_aligned_(is_aligned) {}

  // Makes an array of values within `spread` of `centre`. DW_INT8 gives codes from -128 to 127.
  dw_values random(int64_t type, int64_t size, double spread, double centre = 0);

  // Makes weights of a float type, DW_INT8 or DW_INT4. A `group_size` of 0 means a whole row.
  dw_matrix matrix(int64_t type, int64_t outputs, int64_t inputs, bool has_bias,
                   int64_t group_size = 0);

  void write(dw_values values, const Doubles& given);

  // Returns what an array holds now, or nothing for one that is absent.
  [[nodiscard]] Doubles read(dw_values values);
  [[nodiscard]] bool stayed_in_bounds() const;

 private:
  std::mt19937 random_;
  bool is_aligned_;
  std::deque<Array> floats_;
  std::deque<std::vector<int8_t>> codes_;
};

Doubles expected_weights(Store& store, const dw_matrix& matrix);
Doubles expected_matmul(Store& store, const dw_matrix& matrix, const Doubles& input);
Doubles expected_function(int64_t function, double eps, Doubles row);
void expect_close(const Doubles& actual, const Doubles& expected, double tolerance);

}  // namespace test
