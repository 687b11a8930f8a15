// The fused row-wise operation: a sum of inputs, a function, dropout, a gain and a shift.
#pragma once

#include "math/activation.h"
#include "math/noise.h"
#include "math/norm.h"
#include "math/values.h"

namespace dw {

// A term's place in dw_rowwise's formula, numbered as in deepwheel.h.
enum class Role : uint8_t { kInput, kGain, kShift, kShiftGain };

// One operand: a view times a factor.
struct Term {
  View view;
  float factor;
  Role role;
};

constexpr int kMaxTerms = 6;

// A row-wise job: dw_rowwise, checked.
struct Rowwise {
  RowIndex shape;
  int64_t width;
  Function function;
  float eps;
  float gain_offset;
  Dropout dropout;
  View output;
  View input_sum;
  int32_t term_count;
  uint32_t roles;         // bit N is set if a term has role N
  Term terms[kMaxTerms];  // NOLINT(*-avoid-c-arrays)

  DW_INLINE void add(const Term& term) {
    terms[term_count++] = term;
    roles |= 1U << static_cast<uint32_t>(term.role);
  }

  [[nodiscard]] DW_INLINE bool has(Role role) const {
    return ((roles >> static_cast<uint32_t>(role)) & 1U) != 0;
  }

  [[nodiscard]] DW_INLINE int64_t rows() const { return shape.outer * shape.middle * shape.inner; }

  // Index must hold rows(). A GPU divides 32-bit integers much faster than 64-bit ones.
  template <class Index>
  [[nodiscard]] DW_INLINE RowIndex index_of(Index row) const {
    const auto inner = static_cast<Index>(shape.inner);
    const auto middle = static_cast<Index>(shape.middle);
    if (row < inner) return {.outer = 0, .middle = 0, .inner = row};
    const Index above = row / inner;
    return {.outer = above / middle, .middle = above % middle, .inner = row % inner};
  }

  // Applies the gain and the shift. sum_of(role) adds up a role's terms, for the columns of
  // `value`.
  template <class Value, class SumOf>
  [[nodiscard]] DW_INLINE Value finish(Value value, const SumOf& sum_of) const {
    if (has(Role::kGain)) value = value * (sum_of(Role::kGain) + gain_offset);
    if (!has(Role::kShift)) return value;
    const Value shift = sum_of(Role::kShift);
    return value + (has(Role::kShiftGain) ? shift * sum_of(Role::kShiftGain) : shift);
  }
};

// The row-wise job that a program needs: output = norm(input) + residual, on dense rows.
struct NormedRows {
  int64_t rows;
  int64_t width;
  Values input;
  Norm norm;
  Values residual;  // optional
  Values output;

  [[nodiscard]] DW_INLINE Rowwise as_rowwise() const {
    const auto view = [](Values values, int64_t stride) {
      return View{.values = values, .strides = {0, 0, stride}, .column_stride = 1};
    };
    Rowwise job{};
    job.shape = {1, 1, rows};
    job.width = width;
    job.function = norm.function;
    job.eps = norm.eps;
    job.gain_offset = norm.gain_offset;
    job.output = view(output, width);
    job.add({.view = view(input, width), .factor = 1, .role = Role::kInput});
    if (norm.gain) job.add({.view = view(norm.gain, 0), .factor = 1, .role = Role::kGain});
    if (norm.shift) job.add({.view = view(norm.shift, 0), .factor = 1, .role = Role::kShift});
    if (residual) job.add({.view = view(residual, width), .factor = 1, .role = Role::kShift});
    return job;
  }
};

}  // namespace dw
