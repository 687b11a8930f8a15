// A matmul's input in shared memory: a chunk of its rows at a time, as floats and after the norm.
#pragma once

#include "cuda/kernels/loaders.h"
#include "cuda/kernels/matmul_arguments.h"

namespace dw::cuda {

// A thread stages the same columns of every row. For the norm's sums, each row has its own warps.
template <class Loader, int kRows>
class StagedInput {
 public:
  static constexpr int kChunk = kStagedValues / kRows;  // in columns

  DW_INLINE StagedInput(const Matmul& job, int first_row)
      : job_(job), width_(static_cast<int>(job.inputs)), first_row_(first_row) {}

  // Stages the chunk that starts at column `first`. Every thread must call it, with 0 at first.
  DW_INLINE void stage(int first) const {
    const Norm& norm = job_.norm;
    const int start = first + (this_thread() * kQuad);
    const int last = lesser(first + kChunk, width_);
    __syncthreads();  // The last chunk may still be in use.
    copy(start, (last + Loader::kColumns - 1) / Loader::kColumns * Loader::kColumns);
    if (norm.gain) {
      Factors factors = factors_at(start);
      __shared__ Array<Spread, kRows> spreads;
      if (first == 0) {
        if constexpr (kRows > 1) __syncthreads();
        const Spread own = norm_spread(*this, width_, norm.function, norm.eps);
        if (this_thread() % kRowThreads == 0) spreads[own_row()] = own;
        __syncthreads();
      }
      DW_ROLLED
      for (int column = start; column < last; column += kStride) {
        const Quad gain = unpack(factors.gain, norm.gain.type);
        const Quad shift = unpack(factors.shift, norm.shift.type);
        factors = factors_at(column + kStride);
        DW_ROLLED
        for (int row = 0; row < kRows; ++row) {
          Quad x = at(row, column);
          DW_UNROLL
          for (int i = 0; i < kQuad; ++i) x[i] = norm.apply(spreads[row], x[i], gain[i], shift[i]);
          slot(row, column).values = x;
        }
      }
    }
    __syncthreads();
  }

  // Returns four staged values: those at `column`, or a later quad of the load that starts there.
  [[nodiscard]] DW_INLINE static Quad at(int row, int column, int later = 0) {
    return slot(row, column, later).values;
  }

  // Returns the sum of map(value) over this thread's row, for norm_spread().
  template <class Map>
  [[nodiscard]] DW_INLINE float sum(const Map& map) const {
    __shared__ Array<float, kWarps> of_warps;  // Each map has its own.
    float total = 0;
    const auto add = [&](int column, const Quad& x) {
      DW_UNROLL
      for (int i = 0; i < kQuad; ++i) total += is_inside(column, i) ? map(x[i]) : 0;
    };
    constexpr int kStep = kRowThreads * kQuad;
    int column = this_thread() % kRowThreads * kQuad;
    DW_ROLLED
    for (; column < lesser(kChunk, width_); column += kStep) add(column, at(own_row(), column));
    DW_ROLLED
    for (; column < width_; column += kInFlight * kStep) {
      Array<uint4, kInFlight> raw{};
      DW_UNROLL
      for (int i = 0; i < kInFlight; ++i) raw[i] = load(row_at(own_row()), column + (i * kStep));
      DW_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const int own = column + (i * kStep);
        if (own < width_) add(own, unpack(raw[i], job_.input.type));
      }
    }
    total = warp_reduce(total, [](float a, float b) { return a + b; });
    if (this_lane() == 0) of_warps[this_thread() / kWarpSize] = total;
    __syncthreads();
    total = 0;
    DW_UNROLL
    for (int i = 0; i < kWarps / kRows; ++i) total += of_warps[(own_row() * kWarps / kRows) + i];
    return total;
  }

 private:
  static constexpr int kStride = kThreads * kQuad;
  static constexpr int kRowThreads = kThreads / kRows;
  static constexpr int kInFlight = 4;

  struct alignas(16) Slot {
    Quad values;
  };

  // Four columns of the norm's weights, on their way.
  struct Factors {
    uint4 gain;
    uint4 shift;
  };

  DW_INLINE static int own_row() { return this_thread() / kRowThreads; }

  // Quads are swizzled, so that threads that read kColumns apart use different banks.
  DW_INLINE static Slot& slot(int row, int column, int later = 0) {
    __shared__ Array<Slot, kStagedValues / kQuad> slots;
    const unsigned quad = static_cast<unsigned>(column) % kChunk / kQuad;
    return slots[static_cast<unsigned>(row * (kChunk / kQuad)) +
                 (quad ^ (quad / 8 % (Loader::kColumns / kQuad)) ^ static_cast<unsigned>(later))];
  }

  // Rows past the end repeat the last one.
  [[nodiscard]] DW_INLINE Values row_at(int row) const {
    const int index = lesser(first_row_ + row, static_cast<int>(job_.rows) - 1);
    return job_.input.from(int64_t{index} * width_);
  }

  [[nodiscard]] DW_INLINE bool is_inside(int column, int i) const {
    return Loader::kIsAligned || column + i < width_;
  }

  // Starts to load four values. Those past the row's end, or of an absent array, are zeros.
  [[nodiscard]] DW_INLINE uint4 load(Values values, int column) const {
    if (column >= width_ || !values) return {};
    if constexpr (Loader::kIsAligned) {
      return FourValues::load<Use::kAgain>(values.data, values.type, column);
    }
    uint4 bits{};
    DW_ROLLED
    for (int i = 0; i < kQuad; ++i) {
      bits = {bits.y, bits.z, bits.w,
              is_inside(column, i) ? Lanes<float>::bits(values.at(column + i)) : 0};
    }
    return bits;
  }

  DW_INLINE static Quad unpack(const uint4& raw, Dtype type) {
    if (!Loader::kIsAligned || type == Dtype::kFloat32)
      return FloatLoader<Dtype::kFloat32>::quad({}, raw, 0);
    return type == Dtype::kFloat16 ? FloatLoader<Dtype::kFloat16>::quad({}, raw, 0)
                                   : FloatLoader<Dtype::kBfloat16>::quad({}, raw, 0);
  }

  [[nodiscard]] DW_INLINE Factors factors_at(int column) const {
    return {.gain = load(job_.norm.gain, column), .shift = load(job_.norm.shift, column)};
  }

  // Copies this thread's columns up to `last`.
  DW_INLINE void copy(int start, int last) const {
    DW_ROLLED
    for (; start < last; start += kInFlight / kRows * kStride) {
      Array<uint4, kInFlight> raw{};
      DW_UNROLL
      for (int i = 0; i < kInFlight; ++i)
        raw[i] = load(row_at(i % kRows), start + (i / kRows * kStride));
      DW_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const int column = start + (i / kRows * kStride);
        if (column < last) slot(i % kRows, column).values = unpack(raw[i], job_.input.type);
      }
    }
  }

  const Matmul& job_;
  int width_;
  int first_row_;
};

}  // namespace dw::cuda
