// Each does the items from `first` up to `last`.
#pragma once

#include <array>

#include "cpu/kernels/matmul.h"
#include "math/fp_quantizer.h"
#include "math/quantizer.h"

namespace dw::cpu {

template <Isa kIsa>
void pack_groups(const Packing& job, int64_t first, int64_t last);

// `first` is a multiple of four.
template <Isa kIsa>
void unpack_values(const Unpacking& job, int64_t first, int64_t last);

// The items are the matmul's outputs. `first` is a multiple of four.
template <Isa kIsa>
void packed_matmul(const PackedMatmul& job, const InputRows& rows, int64_t first, int64_t last);

// A faster matmul, for E4M3 weights and very few rows. It reads the rows in a form of its own.
struct InterleavedRows {
  static constexpr int64_t kMost = 6;
  static constexpr int64_t kUnit = 64;  // must divide the rows' width and the groups

  float* data;
  int64_t count;
  std::array<double, kMost> gains;
};

template <Isa kIsa>
void interleave(const PackedMatmul& job, InterleavedRows& rows);  // in place

template <Isa kIsa>
void e4m3_matmul(const PackedMatmul& job, const InterleavedRows& rows, int64_t first, int64_t last);

template <Isa kIsa>
void quantize_groups(const Quantizing& job, int64_t first, int64_t last);

template <Isa kIsa>
void dequantize_groups(const Dequantizing& job, int64_t first, int64_t last);

}  // namespace dw::cpu
