// A matmul with weights, fused with a norm, bias, activation, gate and residual.
#pragma once

#include "math/activation.h"
#include "math/norm.h"
#include "math/values.h"

namespace dw {

// The weights of a linear layer: dw_matrix, checked.
struct Matrix {
  Values weights;  // [outputs, inputs]
  Values scales;
  Values bias;
  int64_t outputs;

  // Applies an output's scale and bias to its dot product. read(values) loads as many values as
  // `sum` has lanes.
  template <class F, class Read>
  [[nodiscard]] DW_INLINE F finish(F sum, int64_t output, const Read& read) const {
    if (scales) sum = sum * read(scales.from(output));
    return bias ? sum + read(bias.from(output)) : sum;
  }
};

constexpr int kMatrices = 3;

// A fused matmul. With x = norm(input):
//   output = activation(x * matrices) * (x * linear) + residual
struct Matmul {
  int64_t rows;
  int64_t inputs;
  Values input;
  Norm norm;
  Matrix matrices[kMatrices];  // NOLINT(*-avoid-c-arrays): their outputs lie end to end
  Matrix linear;               // optional gate, beside one matrix of the same shape and type
  Function activation;
  Values residual;  // optional
  Values output;

  [[nodiscard]] DW_INLINE int64_t outputs() const {
    return matrices[0].outputs + matrices[1].outputs + matrices[2].outputs;
  }

  [[nodiscard]] DW_INLINE int64_t index_of(int64_t row, int64_t column) const {
    return (row * outputs()) + column;
  }

  template <class F, class Read>
  [[nodiscard]] DW_INLINE F plus_residual(F value, int64_t index, const Read& read) const {
    return residual ? value + read(residual.from(index)) : value;
  }
};

}  // namespace dw
