// The interface of the CPU matmul kernel.
#pragma once

#include "cpu/isa.h"
#include "math/matmul.h"

namespace dw::cpu {

constexpr int64_t kMatmulRows = 48;

// Up to kMatmulRows rows of a matmul's input, as float32 and with the norm applied. Each is padded
// with zeros to a multiple of 16 floats.
struct InputRows {
  float* data;
  int64_t stride;
  int64_t first;
  int64_t count;
};

// Computes the output columns from `first` up to `last`, for these rows.
template <Isa kIsa>
void matmul_columns(const Matmul& job, const InputRows& rows, int64_t first, int64_t last);

}  // namespace dw::cpu
