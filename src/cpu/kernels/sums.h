// The loaders of the CPU matmul for quantized weights. Each finds the dot products of some outputs.
#pragma once

#include "cpu/kernels/matmul.h"
#include "cpu/kernels/vector.h"

namespace dw::cpu::inline DW_ISA {

// A range of one matrix's outputs, and the place for their dot products with each input row.
struct Piece {
  const Weights& weights;
  int64_t first;
  int64_t count;
  float* sums;  // [rows, stride], with room for a multiple of kPanelGrain outputs
  int64_t stride;
};

void encode_for_integers(const Weights& weights, const float* values, char* to);
void integer_sums(const Piece& piece, const InputRows& rows);

void encode_for_fp8(const Weights& weights, Method method, const float* values, char* to);
void fp8_sums(const Piece& piece, const InputRows& rows);

void minifloat_sums(const Piece& piece, const InputRows& rows);

}  // namespace dw::cpu::inline DW_ISA
