// A vector of values in one thread's registers: the F of the rules in src/math. A rule then tests
// its settings once for the whole vector, and not for each value.
#pragma once

#include "cuda/kernels/device.h"

namespace dw::cuda {

template <class T, int kCount>
struct Vector {
  Array<T, kCount> lanes;

  Vector() = default;

  // NOLINTNEXTLINE(*-explicit-*,*-member-init): the rules mix vectors and scalars.
  DW_INLINE Vector(T value) {
    DW_UNROLL
    for (int i = 0; i < kCount; ++i) lanes[i] = value;
  }

  // Returns the vector whose lanes are lane(0), lane(1) and so on.
  template <class Lane>
  DW_INLINE static Vector of(const Lane& lane) {
    Vector result;  // NOLINT(*-member-init)
    DW_UNROLL
    for (int i = 0; i < kCount; ++i) result.lanes[i] = lane(i);
    return result;
  }

  DW_INLINE T operator[](int i) const { return lanes[i]; }

  // NOLINTBEGIN(bugprone-macro-parentheses)
#define DW_LANEWISE(sign)                                                   \
  DW_INLINE friend Vector operator sign(const Vector& a, const Vector& b) { \
    return of([&](int i) { return a[i] sign b[i]; });                       \
  }
  // NOLINTEND(bugprone-macro-parentheses)
  DW_LANEWISE(+)
  DW_LANEWISE(-)
  DW_LANEWISE(*)
  DW_LANEWISE(/)
  DW_LANEWISE(^)
#undef DW_LANEWISE

  DW_INLINE Vector operator-() const {
    return of([&](int i) { return -lanes[i]; });
  }

  DW_INLINE Vector operator>>(int bits) const {
    return of([&](int i) { return lanes[i] >> bits; });
  }

  DW_INLINE Vector<bool, kCount> operator<(const Vector& other) const {
    return Vector<bool, kCount>::of([&](int i) { return lanes[i] < other[i]; });
  }

  DW_INLINE friend Vector select(const Vector<bool, kCount>& condition, const Vector& then,
                                 const Vector& otherwise) {
    return of([&](int i) { return dw::select(condition[i], then[i], otherwise[i]); });
  }

  DW_INLINE friend Vector fma(const Vector& a, const Vector& b, const Vector& c) {
    return of([&](int i) { return dw::fma(a[i], b[i], c[i]); });
  }

  DW_INLINE friend Vector sqrt(const Vector& x) {
    return of([&](int i) { return dw::sqrt(x[i]); });
  }

#ifdef __CUDA_ARCH__
  // One instruction, right to the last bit but one. Division has a branch for each lane.
  DW_INLINE friend Vector reciprocal(const Vector& x) {
    return of([&](int i) {
      float result;
      asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x[i]));
      return result;
    });
  }
#endif

  DW_INLINE friend Vector exp(const Vector& x) {
    return of([&](int i) { return dw::exp(x[i]); });
  }

  DW_INLINE friend Vector erf(const Vector& x) {
    return of([&](int i) { return dw::erf(x[i]); });
  }
};

}  // namespace dw::cuda

template <int kCount>
struct dw::Lanes<dw::cuda::Vector<float, kCount>> {
  using Floats = cuda::Vector<float, kCount>;
  using Bits = cuda::Vector<uint32_t, kCount>;

  DW_INLINE static Bits bits(const Floats& values) {
    return Bits::of([&](int i) { return Lanes<float>::bits(values[i]); });
  }

  DW_INLINE static Floats from_bits(const Bits& bits) {
    return Floats::of([&](int i) { return Lanes<float>::from_bits(bits[i]); });
  }

  DW_INLINE static Bits below(const Bits& a, const Bits& b, const Bits& then,
                              const Bits& otherwise) {
    return select(a < b, then, otherwise);
  }
};
