// A thread's part of the dot products of a warp's rows of weights with the staged input.
#pragma once

#include "cuda/kernels/staged_input.h"

namespace dw::cuda {

// Partial dot products, by input row and then by row of weights.
template <int kRows>
using Sums = Array<float, kRows * kWeightRows>;

// A step is one load from each row of weights. Each is loaded again as soon as it has been used.
template <class Loader, int kRows>
class Products {
 public:
  DW_INLINE Products(const Weights& format, int slice, int slice_bits)
      : format_(format),
        stride_((kWarpSize * Loader::kColumns) << slice_bits),
        column_(((slice * kWarpSize) + this_lane()) * Loader::kColumns) {}

  // Starts the first loads from row_at(0) and the rows after it.
  template <class RowAt>
  DW_INLINE void start(const RowAt& row_at) {
    DW_UNROLL
    for (int i = 0; i < kWeightRows; ++i) rows_[i] = row_at(i);
    DW_UNROLL
    for (int step = 0; step < kSteps; ++step) load(step, column_ + (step * stride_));
  }

  // Every thread must call it. An input of one chunk may be staged already.
  DW_INLINE Sums<kRows> add_up(const StagedInput<Loader, kRows>& input, bool is_staged) {
    Sums<kRows> sums{};
    DW_ROLLED
    for (int first = 0; first < format_.width; first += Input::kChunk) {
      if (!is_staged || format_.width > Input::kChunk) input.stage(first);
      DW_ROLLED
      while (column_ < lesser(first + Input::kChunk, format_.width)) {
        DW_UNROLL
        for (int step = 0; step < kSteps; ++step, column_ += stride_) {
          if (column_ < format_.width) add_step(loads_[step], sums);
          load(step, column_ + (kSteps * stride_));
        }
      }
    }
    return sums;
  }

 private:
  using Input = StagedInput<Loader, kRows>;
  using Loads = Array<typename Loader::Raw, kWeightRows>;
  using Scales = Array<float, kWeightRows>;

  static constexpr int kSteps = steps_in_flight(kRows, Loader::kIsScaled);
  static constexpr int kQuads = Loader::kColumns / kQuad;

  DW_INLINE void load(int step, int column) {
    if (column >= format_.width) return;
    DW_UNROLL
    for (int i = 0; i < kWeightRows; ++i) loads_[step][i] = Loader::load(format_, rows_[i], column);
  }

  DW_INLINE void add_step(Loads loads, Sums<kRows>& sums) const {
    Scales scales{};  // NOLINT(misc-const-correctness): only some loaders have any.
    if constexpr (Loader::kIsScaled) {
      DW_UNROLL
      for (int i = 0; i < kWeightRows; ++i) scales[i] = Loader::scale(format_, loads[i]);
    }
    if constexpr (Loader::kIsScaled && kRows == 1) {
      // Scaling the sums and not the weights saves instructions, but takes registers.
      Sums<kRows> unscaled{};
      DW_UNROLL
      for (int first = 0; first < kQuads; first += Loader::kQuads)
        add_quads<false>(loads, first, scales, unscaled);
      DW_UNROLL
      for (int i = 0; i < kWeightRows; ++i) sums[i] = fma(unscaled[i], scales[i], sums[i]);
    } else {
      DW_ROLLED
      for (int first = 0; first < kQuads; first += Loader::kQuads)
        add_quads<Loader::kIsScaled>(loads, first, scales, sums);
    }
  }

  // Adds the products of the quads that the loader gives next, of which `first` have gone before.
  template <bool kScalesWeights>
  DW_INLINE void add_quads(Loads& loads, int first, const Scales& scales, Sums<kRows>& sums) const {
    DW_UNROLL
    for (int quad = 0; quad < Loader::kQuads; ++quad) {
      Array<Quad, kRows> x{};
      DW_UNROLL
      for (int row = 0; row < kRows; ++row) x[row] = Input::at(row, column_, first + quad);
      DW_UNROLL
      for (int output = 0; output < kWeightRows; ++output) {
        const Quad values = Loader::quad(format_, loads[output], quad);
        DW_UNROLL
        for (int i = 0; i < kRows * kQuad; ++i) {
          const float value = values[i % kQuad];
          float& sum = sums[(i / kQuad * kWeightRows) + output];
          sum = fma(kScalesWeights ? value * scales[output] : value, x[i / kQuad][i % kQuad], sum);
        }
      }
    }
    if constexpr (Loader::kQuads < kQuads) {
      DW_UNROLL
      for (int output = 0; output < kWeightRows; ++output) Loader::advance(loads[output]);
    }
  }

  const Weights& format_;
  int stride_;
  int column_;  // of the step that is used next
  Array<WeightRow, kWeightRows> rows_{};
  Array<Loads, kSteps> loads_{};
};

}  // namespace dw::cuda
