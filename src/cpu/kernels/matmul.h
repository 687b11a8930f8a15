#pragma once

#include "cpu/isa.h"
#include "math/matmul.h"

namespace dw::cpu {

constexpr int64_t kMatmulRows = 48;

// Up to kProductRows rows of the input, past the norm, each padded with zeros to 16 floats.
struct InputRows {
  float* data;
  int64_t stride;
  int64_t first;
  int64_t count;
};

template <Isa kIsa>
void matmul_columns(const Matmul& job, const InputRows& rows, int64_t first, int64_t last);

}  // namespace dw::cpu
