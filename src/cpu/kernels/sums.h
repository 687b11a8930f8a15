// The loaders of the CPU matmul for quantized weights. Each finds the dot products of some outputs.
#pragma once

#include "core/sizes.h"
#include "cpu/kernels/formats.h"
#include "cpu/kernels/matmul.h"

namespace dw::cpu::inline DW_ISA {

// A range of one matrix's outputs, and the place for their dot products with each input row.
struct Piece {
  const Weights& weights;
  int64_t first;
  int64_t count;
  float* sums;  // [rows, stride], with room for a multiple of kPanelGrain outputs
  int64_t stride;
};

// A piece's outputs as four streams of equal length, of which the last may overlap others. Decoding
// leaves the processor little room to load ahead, so each stream is prefetched.
struct Streams {
  int64_t steps;
  std::array<int64_t, kBlockVectors> starts;

  DW_INLINE explicit Streams(int64_t count)
      : steps(divide_up(count, kBlockVectors)), starts(per_vector([&](size_t i) {
          return lesser(static_cast<int64_t>(i) * steps, count - steps);
        })) {}

  DW_INLINE void store(const std::array<float, kBlockVectors>& sums, float* to) const {
    DW_UNROLL
    for (size_t i = 0; i < kBlockVectors; ++i) to[starts[i]] = sums[i];
  }
};

constexpr int64_t kStreamAhead = 2048;  // in bytes

void encode_for_integers(const Weights& weights, Method method, const float* values, char* to);
void integer_sums(const Piece& piece, const InputRows& rows);

void encode_for_fp8(const Weights& weights, Method method, const float* values, char* to);
void fp8_sums(const Piece& piece, const InputRows& rows);

void minifloat_sums(const Piece& piece, const InputRows& rows);

}  // namespace dw::cpu::inline DW_ISA
