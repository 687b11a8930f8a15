// The interface of the CPU quantizer kernels. Each does the items from `first` up to `last`.
#pragma once

#include <array>

#include "cpu/kernels/matmul.h"
#include "math/fp_quantizer.h"
#include "math/quantizer.h"

namespace dw::cpu {

// Quantizes groups to minifloats.
template <Isa kIsa>
void pack_groups(const Packing& job, int64_t first, int64_t last);

// Dequantizes minifloats. The items are output values, and `first` is a multiple of four.
template <Isa kIsa>
void unpack_values(const Unpacking& job, int64_t first, int64_t last);

// Runs a matmul with packed weights. The items are outputs, and `first` is a multiple of four.
template <Isa kIsa>
void packed_matmul(const PackedMatmul& job, const InputRows& rows, int64_t first, int64_t last);

// The input of e4m3_matmul(): rows that interleave() has permuted and scaled.
struct InterleavedRows {
  static constexpr int64_t kMost = 6;
  static constexpr int64_t kUnit = 64;  // must divide the rows' width and the groups

  float* data;
  int64_t count;
  std::array<double, kMost> gains;  // for each row, the factor that undoes the scaling
};

// Permutes and scales the rows in place, and sets their gains.
template <Isa kIsa>
void interleave(const PackedMatmul& job, InterleavedRows& rows);

// Runs a faster form of packed_matmul(), for FP8 E4M3 weights and very few rows.
template <Isa kIsa>
void e4m3_matmul(const PackedMatmul& job, const InterleavedRows& rows, int64_t first, int64_t last);

// Quantizes groups to integers.
template <Isa kIsa>
void quantize_groups(const Quantizing& job, int64_t first, int64_t last);

// Dequantizes integers. The items are the output's groups.
template <Isa kIsa>
void dequantize_groups(const Dequantizing& job, int64_t first, int64_t last);

}  // namespace dw::cpu
