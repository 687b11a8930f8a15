// Prepares a CPU matmul's input as the InputRows that the kernels read.
#pragma once

#include <algorithm>
#include <array>
#include <memory>

#include "cpu/kernels/matmul.h"
#include "math/rowwise.h"

namespace dw::cpu {

// Returns the grain size: the fewest items worth a thread's while, if each has `values` values.
int64_t grain_for(int64_t values);

// Floats that start on a cache line. Those for a few rows lie on the stack.
class Scratch {
 public:
  static constexpr int64_t kFew = 1 << 14;

  explicit Scratch(int64_t floats);
  [[nodiscard]] float* data();

 private:
  alignas(64) std::array<float, kFew> few_;
  std::unique_ptr<float[]> many_;  // NOLINT(*-avoid-c-arrays)
};

// A matmul's input, [rows, width], and the norm to apply to it.
struct MatmulInput {
  Values values;
  int64_t rows;
  int64_t width;
  Norm norm;
  Method method;

  // A row in an encoded form is followed by room for its floats.
  [[nodiscard]] int64_t encoded_floats() const;
  [[nodiscard]] int64_t stride() const;
  [[nodiscard]] int64_t rows_per_pass() const;
  [[nodiscard]] int64_t scratch_floats() const { return stride() * rows_per_pass(); }

  // Whether the kernels can read the values where they are.
  [[nodiscard]] bool is_ready() const;

  [[nodiscard]] bool is_plain_float32() const {
    return !norm.gain && values.type == Dtype::kFloat32;
  }

  // Returns the job that writes one row with the norm applied.
  [[nodiscard]] Rowwise conversion(int64_t row, float* to) const;

  // Calls use(rows) for each pass. The rows are to lie in `scratch`.
  template <class Use>
  void for_each_pass(float* scratch, const Use& use) const {
    const int64_t most = rows_per_pass();
    for (int64_t first = 0; first < rows; first += most) {
      use(InputRows{.data = scratch,
                    .stride = stride(),
                    .first = first,
                    .count = std::min(most, rows - first),
                    .method = method});
    }
  }

 private:
  [[nodiscard]] Dtype type() const;  // of the converted rows
  [[nodiscard]] int64_t per_float() const { return 4 / bytes_of(type()); }
};

}  // namespace dw::cpu
