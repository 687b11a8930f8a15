// The CPU kernel that adds a gradient to its sum, and measures the result in the same pass.
#include <type_traits>

#include "cpu/kernels/formats.h"
#include "cpu/kernels/optimizer.h"

namespace dw::cpu {
namespace {

template <class Sum, class Grad>
DW_INLINE float add(const GradientSum job, Sum sum, Grad grad, int64_t start, int64_t count) {
  Block squares = zero_block();
  for_each_block(count, [&](int64_t offset, auto extent) {
    const int64_t index = start + offset;
    prefetch_ahead<2048>(sum, job.sum.data, index);
    if (job.grad.data != nullptr) {
      prefetch_ahead<2048>(grad, job.grad.data, index);
      Block values = extent.load(grad, job.grad.data, index);
      if (job.adds) {
        const Block earlier = extent.load(sum, job.sum.data, index);
        values = per_vector([&](size_t i) { return earlier[i] + values[i]; });
      }
      extent.store(sum, job.sum.data, index, values);
    }
    // As stored: a sum that overflows float16 must show in the norm.
    const Block stored = extent.load(sum, job.sum.data, index);
    squares = per_vector([&](size_t i) { return xsimd::fma(stored[i], stored[i], squares[i]); });
  });
  return xsimd::reduce_add((squares[0] + squares[1]) + (squares[2] + squares[3]));
}

}  // namespace

template <Isa kIsa>
DW_FLATTEN float add_gradient_chunk(const GradientSum& job, int64_t start, int64_t count) {
  if (job.sum.type == Dtype::kBfloat16 && job.grad.type == Dtype::kBfloat16) {
    return add(job, InterleavedBfloat16{}, InterleavedBfloat16{}, start, count);
  }
  return add(job, AnyFormat{job.sum.type}, AnyFormat{job.grad.type}, start, count);
}

template float add_gradient_chunk<kThisIsa>(const GradientSum&, int64_t, int64_t);

}  // namespace dw::cpu
