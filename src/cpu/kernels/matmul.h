// The interface of the CPU matmul kernels.
#pragma once

#include "cpu/isa.h"
#include "math/matmul.h"

namespace dw::cpu {

// A matmul of few rows is limited by memory, and streams its weights through dot products. One of
// many rows is limited by arithmetic, and copies them into panels.
enum class Method : std::uint8_t {
  kDots,
  kPanels,
  kPanelsOfPairs,  // in the place of each float a pair of bfloat16 values, which is twice as fast
  // The rest read their input in a form of their own, which encode_row() makes.
  kIntegerDots,
  kIntegerPanels,
  kE4m3Dots,
  kFp8DotsOfPairs,
};

constexpr bool is_encoded(Method method) { return method >= Method::kIntegerDots; }

constexpr bool has_panels(Method method) {
  return method == Method::kPanels || method == Method::kPanelsOfPairs ||
         method == Method::kIntegerPanels;
}

// The most rows in one pass over the weights, for dot products and for panels.
constexpr int64_t kDotRows = 48;
constexpr int64_t kPanelRows = 192;

// A panel's width divides this on every instruction set.
constexpr int64_t kPanelGrain = 32;

// The widest rows for kIntegerDots.
constexpr int64_t kMostForIntegerDots = 1 << 15;

// For the FP8 methods, this must divide the rows' width and the groups.
constexpr int64_t kFp8Unit = 64;

// An encoded row takes no more than a float for each column, in multiples of this, and a cache
// line.
constexpr int64_t kEncodedUnit = 128;

// The rows of one pass of a matmul's input, with the norm applied. For kDots, each is padded with
// zeros to a multiple of 16 floats.
struct InputRows {
  float* data;
  int64_t stride;
  int64_t first;
  int64_t count;
  Method method;
  bool has_dot_products;  // the instructions of that name may be used

  [[nodiscard]] DW_INLINE char* row(int64_t index) const {
    return reinterpret_cast<char*>(data + (index * stride));
  }
};

// Writes a row of floats in the form that the rows' method reads with these weights.
template <Isa kIsa>
void encode_row(const Weights& weights, const InputRows& rows, int64_t row, const float* values);

// Computes the output columns from `first` up to `last`, for these rows.
template <Isa kIsa>
void matmul_columns(const Matmul& job, const InputRows& rows, int64_t first, int64_t last);

// Likewise, for rows of kDots. `first` is a multiple of four.
template <Isa kIsa>
void transposed_columns(const TransposedMatmul& job, const InputRows& rows, int64_t first,
                        int64_t last);

}  // namespace dw::cpu
