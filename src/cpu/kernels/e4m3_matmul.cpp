// The CPU matmul for FP8 E4M3 weights and very few rows.
//
// Decoding is most of its work, so it is cut down to shifts and masks, at twice the speed of a
// conversion. Each byte of a lane goes to a vector of its own, with its exponent left in the low
// bits of the float's. So the weights come out permuted and too small, and interleave() permutes
// and scales the input to match.
#include <cmath>

#include "cpu/kernels/minifloats.h"
#include "cpu/kernels/quantizers.h"

namespace dw::cpu {
namespace {

static_assert(InterleavedRows::kUnit % kBlockSize == 0);

// Returns the power of two by which tiny_weights() are too small.
DW_INLINE int shortfall(bool has_zero) { return has_zero ? 120 : 119; }

// Decodes a block of E4M3 codes, in interleaved order and divided by 2^shortfall().
template <bool kHasZero>
DW_INLINE Block tiny_weights(const char* codes) {
  using Halves = xsimd::batch<int16_t, DW_XSIMD_ARCH>;
  const auto of_high_bytes = [](Halves halves) {
    const Bits pair = xsimd::bitwise_cast<uint32_t>(halves >> 4) & Bits(0x87f087f0U);
    return kHasZero ? pair : pair + Bits(0x00800080U);
  };
  const auto halves = read<Halves>(codes);
  const std::array pairs{of_high_bytes(halves << 8), of_high_bytes(halves)};
  return per_vector([&](size_t i) {
    return Lanes<Floats>::from_bits(i < 2 ? pairs[i] << 16 : pairs[i - 2] & Bits(0xffff0000U));
  });
}

// Computes one output for kRows input rows.
template <bool kHasZero, size_t kRows>
DW_INLINE void matmul_row(const PackedMatmul& job, const InterleavedRows& rows, int64_t first_row,
                          int64_t output) {
  const auto row_at = [&](size_t row) { return first_row + static_cast<int64_t>(row); };
  std::array<Floats, kRows> totals{};
  totals.fill(Floats(0.0F));
  const auto add_share = [&](int64_t offset, const char* codes, int64_t count, float scale) {
    std::array<Block, kRows> sums{};
    sums.fill(zero_block());
    for (int64_t index = 0; index < count; index += InterleavedRows::kUnit) {
      prefetch<kIntoL1>(codes, index + 8192);
      DW_UNROLL
      for (int64_t block = 0; block < InterleavedRows::kUnit; block += kBlockSize) {
        const int64_t at = index + block;
        const Block weights = tiny_weights<kHasZero>(codes + at);
        DW_UNROLL
        for (size_t row = 0; row < kRows; ++row) {
          const float* const input = rows.data + (row_at(row) * job.inputs) + offset + at;
          const Block x = Float32::load(reinterpret_cast<const char*>(input));
          sums[row] =
              per_vector([&](size_t i) { return xsimd::fma(weights[i], x[i], sums[row][i]); });
        }
      }
    }
    DW_UNROLL
    for (size_t row = 0; row < kRows; ++row) {
      const Floats sum = (sums[row][0] + sums[row][1]) + (sums[row][2] + sums[row][3]);
      totals[row] = xsimd::fma(sum, Floats(scale), totals[row]);
    }
  };
  for_each_share(job.weights, output * job.inputs, job.inputs, add_share);
  for (size_t row = 0; row < kRows; ++row) {
    const double sum =
        xsimd::reduce_add(totals[row]) * rows.gains[static_cast<size_t>(row_at(row))];
    job.output.set((row_at(row) * job.outputs) + output, static_cast<float>(sum));
  }
}

template <bool kHasZero>
DW_FLATTEN void matmul_range(const PackedMatmul job, const InterleavedRows& rows, int64_t first,
                             int64_t last) {
  for (int64_t output = first; output < last; ++output) {
    int64_t row = 0;
    for (; row + 2 <= rows.count; row += 2) matmul_row<kHasZero, 2>(job, rows, row, output);
    if (row < rows.count) matmul_row<kHasZero, 1>(job, rows, row, output);
  }
}

}  // namespace

template <>
void interleave<kThisIsa>(const PackedMatmul& job, InterleavedRows& rows) {
  for (int64_t row = 0; row < rows.count; ++row) {
    float* const values = rows.data + (row * job.inputs);
    uint32_t largest = 0;
    for (int64_t i = 0; i < job.inputs; ++i) largest = greater(largest, magnitude_bits(values[i]));
    // The largest input comes to about 2^100, which puts the sums in the middle of a float's range.
    const int exponent = 100 + 127 - static_cast<int>(largest >> 23);
    const double factor = std::ldexp(1.0, exponent);
    rows.gains[static_cast<size_t>(row)] =
        std::ldexp(1.0, shortfall(job.weights.format.has_zero) - exponent);

    for (float* block = values; block < values + job.inputs; block += kBlockSize) {
      const auto given = read<std::array<float, kBlockSize>>(reinterpret_cast<const char*>(block));
      for (size_t i = 0; i < given.size(); ++i) {
        block[(i % kBlockVectors * kLanes) + (i / kBlockVectors)] =
            static_cast<float>(given[i] * factor);
      }
    }
  }
}

template <>
void e4m3_matmul<kThisIsa>(const PackedMatmul& job, const InterleavedRows& rows, int64_t first,
                           int64_t last) {
  (job.weights.format.has_zero ? matmul_range<true> : matmul_range<false>)(job, rows, first, last);
}

}  // namespace dw::cpu
