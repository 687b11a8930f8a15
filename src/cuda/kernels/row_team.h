// The threads that hold one row in their registers. A block has several teams if rows are short.
#pragma once

#include "cuda/kernels/octets.h"
#include "math/activation.h"

namespace dw::cuda {

// A team has a power of two of threads, from part of a warp to the whole block. Every thread of the
// block must join each reduction, so a team with no row takes part with no columns.
struct RowTeam {
  int size_log2;

  [[nodiscard]] DW_INLINE int size() const { return 1 << size_log2; }
  [[nodiscard]] DW_INLINE int per_block() const { return kThreads >> size_log2; }
  [[nodiscard]] DW_INLINE int number() const { return this_thread() >> size_log2; }

  // Returns this thread's share of the columns from `first` to `end`.
  template <int kOctets>
  [[nodiscard]] DW_INLINE Octets<kOctets> share(int first, int end) const {
    const int rank = this_thread() & (size() - 1);
    return {.first = first + (rank * kOctet), .step = size() * kOctet, .end = end};
  }

  template <class Share>
  [[nodiscard]] DW_INLINE float sum(const Share& share, const Share::Floats& values) const {
    return reduce(share, values, 0, [](float a, float b) { return a + b; });
  }

  template <class Share>
  [[nodiscard]] DW_INLINE float max(const Share& share, const Share::Floats& values) const {
    return reduce(share, values, kLowest, [](float a, float b) { return greater(a, b); });
  }

 private:
  template <class Share, class Combine>
  [[nodiscard]] DW_INLINE float reduce(const Share& share, const Share::Floats& values,
                                       float neutral, const Combine& combine) const {
    float total = neutral;
    DW_UNROLL
    for (int octet = 0; octet < Share::kCount / kOctet; ++octet) {
      float part = values[octet * kOctet];
      DW_UNROLL
      for (int i = 1; i < kOctet; ++i) part = combine(part, values[(octet * kOctet) + i]);
      if (share.has(octet)) total = combine(total, part);
    }
    if (size() < kWarpSize) return across_lanes(total, size(), combine);
    total = across_lanes(total, kWarpSize, combine);
    if (size() == kWarpSize) return total;

    Array<float, kWarps>& of_warps = exchange();
    const unsigned warp = threadIdx.x / kWarpSize;
    const auto warps = static_cast<unsigned>(size()) / kWarpSize;
    if (threadIdx.x % kWarpSize == 0) of_warps[warp] = total;
    __syncthreads();
    total = threadIdx.x % kWarps < warps ? of_warps[(warp & ~(warps - 1)) + (threadIdx.x % kWarps)]
                                         : neutral;
    __syncthreads();  // The next call writes the same memory.
    return across_lanes(total, kWarps, combine);
  }

  // Combines the values in each group of `lanes` neighbouring lanes.
  template <class Combine>
  DW_INLINE static float across_lanes(float value, int lanes, const Combine& combine) {
    for (int distance = lanes / 2; distance > 0; distance /= 2) {
      value = combine(value, __shfl_xor_sync(0xffffffffU, value, distance));
    }
    return value;
  }

  DW_INLINE static Array<float, kWarps>& exchange() {
    __shared__ Array<float, kWarps> of_warps;
    return of_warps;
  }
};

}  // namespace dw::cuda
