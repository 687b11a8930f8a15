// The CPU kernel that adds a gradient to its sum, and measures the result in the same pass.
#include <type_traits>

#include "cpu/kernels/formats.h"
#include "cpu/kernels/optimizer.h"

namespace dw::cpu {
namespace {

// Stores that bypass the cache spare the read of a sum that is only replaced. Arm's cores find such
// runs of stores by themselves.
#ifdef __x86_64__
constexpr int64_t kLeastStreamed = 1 << 18;  // A smaller sum may stay in cache until the step.

// NOLINTBEGIN(portability-simd-intrinsics)
DW_INLINE void stream(char* to, const char* from, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += sizeof(__m128i)) {
    _mm_stream_si128(reinterpret_cast<__m128i*>(to + at), read<__m128i>(from + at));
  }
}
DW_INLINE void end_streams() { _mm_sfence(); }  // Another thread may read them next.
// NOLINTEND(portability-simd-intrinsics)

DW_INLINE bool may_stream(const GradientSum& job) {
  const bool is_copy = !job.adds && job.grad.data != nullptr && job.grad.type == job.sum.type;
  const bool is_aligned = reinterpret_cast<uintptr_t>(job.sum.data) % sizeof(__m128i) == 0;
  return is_copy && is_aligned && job.size >= kLeastStreamed;
}
#else
DW_INLINE void stream(char* /*to*/, const char* /*from*/, int64_t /*bytes*/) {}
DW_INLINE void end_streams() {}
DW_INLINE bool may_stream(const GradientSum& /*job*/) { return false; }
#endif

template <class Sum, class Grad>
DW_INLINE float add(const GradientSum job, Sum sum, Grad grad, int64_t start, int64_t count) {
  Block squares = zero_block();
  const auto measure = [&](const Block& values) {
    squares = per_vector([&](size_t i) { return xsimd::fma(values[i], values[i], squares[i]); });
  };
  const int64_t streamed = may_stream(job) ? count - (count % kBlockSize) : 0;
  for (int64_t index = start; index < start + streamed; index += kBlockSize) {
    prefetch_ahead<2048>(grad, job.grad.data, index);
    stream(job.sum.data + (index * sum.bytes()), job.grad.data + (index * grad.bytes()),
           kBlockSize * sum.bytes());
    measure(Whole{}.load(grad, job.grad.data, index));
  }
  if (streamed > 0) end_streams();

  for_each_block(count - streamed, [&](int64_t offset, auto extent) {
    const int64_t index = start + streamed + offset;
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
    measure(extent.load(sum, job.sum.data, index));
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
