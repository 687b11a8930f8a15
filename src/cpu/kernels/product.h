#pragma once

#include "cpu/isa.h"
#include "math/product.h"

namespace dw::cpu {

constexpr int64_t kProductRows = 48;

// Up to kProductRows rows of the input, past the norm, each padded with zeros to 16 floats.
struct StagedRows {
  float* data;
  int64_t stride;
  int64_t first;
  int64_t count;
};

template <Isa kIsa>
void multiply_columns(const Product& product, const StagedRows& rows, int64_t first, int64_t last);

}  // namespace dw::cpu
