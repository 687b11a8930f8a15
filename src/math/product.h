// A product of a few rows with weights, and all that is fused with it.
#pragma once

#include "math/activation.h"
#include "math/values.h"

namespace dw {

struct Matrix {
  Values weights;  // [outputs, inputs]
  Values scales;
  Values bias;
  int64_t outputs;

  [[nodiscard]] DW_INLINE float finish(float sum, int64_t output) const {
    if (scales) sum *= scales.at(output);
    return bias ? sum + bias.at(output) : sum;
  }
};

struct Norm {
  Function function;  // the identity for none
  float eps;
  Values gain;
  Values shift;
};

constexpr int kMatrices = 3;

// With x = norm(input): output = activation(x * matrices) * (x * linear) + residual.
struct Product {
  int64_t rows;
  int64_t inputs;
  Values input;
  Norm norm;
  Matrix matrices[kMatrices];  // NOLINT(*-avoid-c-arrays): their outputs lie end to end
  Matrix linear;               // optional, beside one matrix of the same shape and type
  Function activation;
  Values residual;  // optional
  Values output;

  [[nodiscard]] DW_INLINE int64_t outputs() const {
    return matrices[0].outputs + matrices[1].outputs + matrices[2].outputs;
  }

  DW_INLINE void store(int64_t row, int64_t column, float value) const {
    const int64_t index = (row * outputs()) + column;
    output.set(index, residual ? value + residual.at(index) : value);
  }
};

}  // namespace dw
