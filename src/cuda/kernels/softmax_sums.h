// Adds up attention's results over ranges of positions: those of warps, and those of blocks.
#pragma once

#include "cuda/kernels/device.h"
#include "cuda/kernels/inference_arguments.h"

namespace dw::cuda {

// One column of the values' sum over some positions, each weighted by exp(score - peak).
struct SoftmaxSum {
  float peak;
  float total;  // of the weights
  float context;

  // Returns the sum over all positions of read(0) to read(count - 1), with kWarps loads in flight.
  template <class Read>
  DW_INLINE static SoftmaxSum of(int count, const Read& read) {
    SoftmaxSum sum{.peak = kLowest, .total = 0, .context = 0};
    DW_ROLLED
    for (int first = 0; first < count; first += kWarps) {
      Array<SoftmaxSum, kWarps> parts{};
      const float before = sum.peak;
      DW_UNROLL
      for (int i = 0; i < kWarps; ++i) {
        parts[i] = first + i < count ? read(first + i) : SoftmaxSum{.peak = kLowest};
      }
      DW_UNROLL
      for (int i = 0; i < kWarps; ++i) sum.peak = greater(sum.peak, parts[i].peak);
      sum.total *= exp(before - sum.peak);
      sum.context *= exp(before - sum.peak);
      DW_UNROLL
      for (int i = 0; i < kWarps; ++i) {
        const float factor = exp(parts[i].peak - sum.peak);
        sum.total = fma(parts[i].total, factor, sum.total);
        sum.context = fma(parts[i].context, factor, sum.context);
      }
    }
    return sum;
  }
};

// Leaves this block's sum for the last of its query's `count` blocks. That one gets the sum of all,
// and true. Every thread must call it, with its column of the head.
DW_INLINE bool add_up_parts(const Parts& parts, int count, int head_size, int column,
                            SoftmaxSum& sum) {
  __shared__ bool is_last;
  const int query = this_block() / parts.count;
  const int64_t stride = Parts::floats_of_each(head_size);
  float* const own = parts.results + (this_block() * stride);
  if (this_thread() == 0) {
    own[0] = sum.peak;
    own[1] = sum.total;
  }
  if (this_thread() < head_size) own[2 + column] = sum.context;
  __syncthreads();
  if (this_thread() == 0) {
    __threadfence();
    is_last = atomicAdd(parts.arrivals + query, 1U) == static_cast<uint32_t>(count - 1);
    if (is_last) parts.arrivals[query] = 0;
    __threadfence();
  }
  __syncthreads();
  if (!is_last) return false;
  sum = SoftmaxSum::of(count, [&](int part) {
    const float* const result = parts.results + (((query * parts.count) + part) * stride);
    return SoftmaxSum{.peak = __ldcg(result),
                      .total = __ldcg(result + 1),
                      .context = __ldcg(result + 2 + column)};
  });
  return true;
}

}  // namespace dw::cuda
