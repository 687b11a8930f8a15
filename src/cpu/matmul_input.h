// Prepares a CPU matmul's input as the InputRows that the kernels read.
#pragma once

#include <algorithm>
#include <vector>

#include "cpu/kernels/matmul.h"
#include "math/rowwise.h"

namespace dw::cpu {

// Returns the grain size: the fewest items worth a thread's while, if each has `values` values.
int64_t grain_for(int64_t values);

// Zeroed floats that start on a cache line.
class Scratch {
 public:
  explicit Scratch(int64_t floats);
  [[nodiscard]] float* data();

 private:
  std::vector<float> memory_;
};

// A matmul's input, [rows, width], and the norm to apply to it.
struct MatmulInput {
  Values values;
  int64_t rows;
  int64_t width;
  Norm norm;
  Method method;

  [[nodiscard]] int64_t stride() const;
  [[nodiscard]] int64_t rows_per_pass() const;
  [[nodiscard]] int64_t scratch_floats() const { return stride() * rows_per_pass(); }

  // Whether the kernels can read the values where they are.
  [[nodiscard]] bool is_ready() const;

  // Calls use(rows, conversion) for each pass. The rows lie in `scratch`, and the conversion is the
  // job that fills them, all but their padding.
  template <class Use>
  void for_each_pass(float* scratch, const Use& use) const {
    const int64_t most = rows_per_pass();
    for (int64_t first = 0; first < rows; first += most) {
      const InputRows pass{.data = scratch,
                           .stride = stride(),
                           .first = first,
                           .count = std::min(most, rows - first),
                           .method = method};
      use(pass, conversion_to(pass));
    }
  }

 private:
  [[nodiscard]] Dtype type() const;  // of the rows
  [[nodiscard]] int64_t per_float() const { return 4 / bytes_of(type()); }
  [[nodiscard]] Rowwise conversion_to(const InputRows& pass) const;
};

}  // namespace dw::cpu
