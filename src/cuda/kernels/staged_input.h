// A matmul's input in shared memory: a chunk of its rows at a time, as floats and after the norm.
#pragma once

#include "cuda/kernels/loaders.h"
#include "cuda/kernels/matmul_arguments.h"

namespace dw::cuda {

// A float for each row, which the rule of a norm treats as one value.
template <int kRows>
struct PerRow : Array<float, kRows> {
  PerRow() = default;
  DW_INLINE explicit PerRow(float value) : PerRow(of([&](int /*row*/) { return value; })) {}

  template <class Make>
  DW_INLINE static PerRow of(const Make& make) {
    PerRow made;
    DW_UNROLL
    for (int row = 0; row < kRows; ++row) made[row] = make(row);
    return made;
  }

  DW_INLINE friend PerRow operator+(PerRow a, PerRow b) { return of([&](int i) { return a[i] + b[i]; }); }
  DW_INLINE friend PerRow operator-(PerRow a, PerRow b) { return of([&](int i) { return a[i] - b[i]; }); }
  DW_INLINE friend PerRow operator*(PerRow a, PerRow b) { return of([&](int i) { return a[i] * b[i]; }); }
  DW_INLINE friend PerRow operator/(PerRow a, PerRow b) { return of([&](int i) { return a[i] / b[i]; }); }
  DW_INLINE friend PerRow sqrt(PerRow a) { return of([&](int i) { return dw::sqrt(a[i]); }); }
};

// A thread stages the same columns of every row.
template <class Loader, int kRows>
class StagedInput {
 public:
  static constexpr int kChunk = kStagedValues / kRows;  // in columns

  DW_INLINE StagedInput(const Matmul& job, int first_row)
      : job_(job), width_(static_cast<int>(job.inputs)), first_row_(first_row) {}

  // Stages the chunk that starts at column `first`. Every thread must call it, with 0 at first.
  DW_INLINE void stage(int first) {
    const Norm& norm = job_.norm;
    const int start = first + (this_thread() * kQuad);
    const int last = lesser(first + kChunk, width_);
    Factors factors = factors_at(start);
    __syncthreads();  // The last chunk may still be in use.
    copy(start, (last + Loader::kColumns - 1) / Loader::kColumns * Loader::kColumns);
    if (norm.gain) {
      if (first == 0) spread_ = norm_spread(*this, width_, norm.function, norm.eps);
      DW_NO_UNROLL
      for (int column = start; column < last; column += kStride) {
        const Quad gain = unpack(factors.gain, norm.gain.type);
        const Quad shift = unpack(factors.shift, norm.shift.type);
        factors = factors_at(column + kStride);
        DW_UNROLL
        for (int row = 0; row < kRows; ++row) {
          Quad x = at(row, column);
          const Spread spread{.center = spread_.center[row], .factor = spread_.factor[row]};
          DW_UNROLL
          for (int i = 0; i < kQuad; ++i) x[i] = norm.apply(spread, x[i], gain[i], shift[i]);
          slot(row, column).values = x;
        }
      }
    }
    __syncthreads();
  }

  // Returns four staged values.
  [[nodiscard]] DW_INLINE static Quad at(int row, int column) { return slot(row, column).values; }

  // Returns each row's sum of map(value), for norm_spread().
  template <class Map>
  [[nodiscard]] DW_INLINE PerRow<kRows> sum(const Map& map) const {
    __shared__ Array<PerRow<kRows>, kWarps> of_warps;  // Each map has its own.
    PerRow<kRows> total(0);
    DW_NO_UNROLL
    for (int column = this_thread() * kQuad; column < width_; column += kStride) {
      Array<Quad, kRows> x{};
      if (column < kChunk) {
        DW_UNROLL
        for (int row = 0; row < kRows; ++row) x[row] = at(row, column);
      } else {
        Array<uint4, kRows> raw{};
        DW_UNROLL
        for (int row = 0; row < kRows; ++row) raw[row] = load(row_at(row), column);
        DW_UNROLL
        for (int row = 0; row < kRows; ++row) x[row] = unpack(raw[row], job_.input.type);
      }
      DW_UNROLL
      for (int i = 0; i < kQuad; ++i) {
        if (is_inside(column, i)) total = total + map(PerRow<kRows>::of([&](int row) { return x[row][i]; }));
      }
    }
    total = PerRow<kRows>::of(
        [&](int row) { return warp_reduce(total[row], [](float a, float b) { return a + b; }); });
    if (this_lane() == 0) of_warps[this_thread() / kWarpSize] = total;
    __syncthreads();
    total = of_warps[0];
    DW_UNROLL
    for (int warp = 1; warp < kWarps; ++warp) total = total + of_warps[warp];
    return total;
  }

 private:
  static constexpr int kStride = kThreads * kQuad;

  struct alignas(16) Slot {
    Quad values;
  };

  // Four columns of the norm's weights, on their way.
  struct Factors {
    uint4 gain;
    uint4 shift;
  };

  // Quads are swizzled, so that threads that read kColumns apart use different banks.
  DW_INLINE static Slot& slot(int row, int column) {
    __shared__ Array<Slot, kStagedValues / kQuad> slots;
    const unsigned quad = static_cast<unsigned>(column) % kChunk / kQuad;
    return slots[(row * (kChunk / kQuad)) + (quad ^ (quad / 8 % (Loader::kColumns / kQuad)))];
  }

  // Rows past the end repeat the last one.
  [[nodiscard]] DW_INLINE Values row_at(int row) const {
    return job_.input.from(lesser<int64_t>(first_row_ + row, job_.rows - 1) * width_);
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
    DW_NO_UNROLL
    for (int i = 0; i < kQuad; ++i) {
      bits = {bits.y, bits.z, bits.w, is_inside(column, i) ? Lanes<float>::bits(values.at(column + i)) : 0};
    }
    return bits;
  }

  DW_INLINE static Quad unpack(const uint4& raw, Dtype type) {
    if (!Loader::kIsAligned || type == Dtype::kFloat32) return FloatLoader<Dtype::kFloat32>::quad({}, raw, 0);
    return type == Dtype::kFloat16 ? FloatLoader<Dtype::kFloat16>::quad({}, raw, 0)
                                   : FloatLoader<Dtype::kBfloat16>::quad({}, raw, 0);
  }

  [[nodiscard]] DW_INLINE Factors factors_at(int column) const {
    return {.gain = load(job_.norm.gain, column), .shift = load(job_.norm.shift, column)};
  }

  // Copies this thread's columns up to `last`, with four loads in flight.
  DW_INLINE void copy(int start, int last) const {
    constexpr int kInFlight = 4;
    DW_NO_UNROLL
    for (; start < last; start += kInFlight / kRows * kStride) {
      Array<uint4, kInFlight> raw{};
      DW_UNROLL
      for (int i = 0; i < kInFlight; ++i) raw[i] = load(row_at(i % kRows), start + (i / kRows * kStride));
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
  SpreadOf<PerRow<kRows>> spread_{};
};

}  // namespace dw::cuda
