// A matmul with weights, fused with a norm, bias, activation, gate and residual.
#pragma once

#include "math/activation.h"
#include "math/norm.h"
#include "math/values.h"
#include "math/weights.h"

namespace dw {

// The weights of a linear layer: dw_matrix, checked.
struct Matrix {
  Weights weights;
  Values bias;
  int64_t outputs;

  // Adds an output's bias to its dot product. read(values) loads as many values as `sum` has lanes.
  template <class F, class Read>
  [[nodiscard]] DW_INLINE F plus_bias(F sum, int64_t output, const Read& read) const {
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
  Matrix linear;               // optional gate, beside one matrix of the same shape and format
  Function activation;
  Values residual;  // optional
  Values output;
  int64_t stride;  // between the rows of the output, and of the residual

  [[nodiscard]] DW_INLINE int64_t outputs() const {
    return matrices[0].outputs + matrices[1].outputs + matrices[2].outputs;
  }

  [[nodiscard]] DW_INLINE int64_t index_of(int64_t row, int64_t column) const {
    return (row * stride) + column;
  }

  template <class F, class Read>
  [[nodiscard]] DW_INLINE F plus_residual(F value, int64_t index, const Read& read) const {
    return residual ? value + read(residual.from(index)) : value;
  }

  // Calls use(job) with this job, or with one for each matrix if their formats differ.
  template <class Use>
  DW_INLINE void for_each_format(const Use& use) const {
    bool are_alike = true;
    for (const Matrix& each : matrices) {
      are_alike &= each.outputs == 0 || each.weights.is_like(matrices[0].weights);
    }
    if (are_alike) return use(*this);
    Matmul part = *this;
    part.matrices[1] = part.matrices[2] = {};
    for (const Matrix& each : matrices) {
      part.matrices[0] = each;
      if (each.outputs != 0) use(part);
      part.output = part.output.from(each.outputs);
      if (residual) part.residual = part.residual.from(each.outputs);
    }
  }
};

// A matmul with the transpose of minifloat weights, which are [inputs, outputs]: a backward pass.
struct TransposedMatmul {
  Packed weights;
  int64_t rows;
  int64_t inputs;
  int64_t outputs;
  Values input;
  Values output;
};

// A job that writes a matrix's weights as floats.
struct Expansion {
  Weights weights;
  int64_t outputs;
  Values output;
};

}  // namespace dw
