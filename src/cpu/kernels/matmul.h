// The interface of the CPU matmul kernel.
#pragma once

#include "cpu/isa.h"
#include "math/matmul.h"

namespace dw::cpu {

// A matmul of few rows is limited by memory, and streams its weights through dot products. One of
// many rows is limited by arithmetic, and copies them into panels. Those hold floats, or in the
// place of each float a pair of bfloat16 values, which is twice as fast.
enum class Method : std::uint8_t { kDots, kPanels, kPanelsOfPairs };

// The most rows in one pass over the weights, for dot products and for panels.
constexpr int64_t kDotRows = 48;
constexpr int64_t kPanelRows = 192;

// A panel's width divides this on every instruction set.
constexpr int64_t kPanelGrain = 32;

// The rows of one pass of a matmul's input, as float32 or pairs, and with the norm applied. For dot
// products, each is padded with zeros to a multiple of 16 floats.
struct InputRows {
  float* data;
  int64_t stride;
  int64_t first;
  int64_t count;
  Method method;
};

// Computes the output columns from `first` up to `last`, for these rows.
template <Isa kIsa>
void matmul_columns(const Matmul& job, const InputRows& rows, int64_t first, int64_t last);

}  // namespace dw::cpu
