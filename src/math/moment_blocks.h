// Adam's moments in 8 bits each. docs/optimizers.md describes the format, which checkpoints hold.
#pragma once

#include "math/scalar.h"

namespace dw {

constexpr int64_t kValuesInBlock = 256;

// The moments of 256 neighbouring values. Bytes of zero stand for moments of zero.
struct MomentBlock {
  uint8_t means[kValuesInBlock];    // NOLINT(*-avoid-c-arrays)
  uint8_t squares[kValuesInBlock];  // NOLINT(*-avoid-c-arrays)
  float mean_scale;
  float square_scale;
};

static_assert(sizeof(MomentBlock) == 520);

// Returns the bits of |value|. They order as the magnitudes do, with NaN on top.
template <class F, class U = typename Lanes<F>::Bits>
DW_INLINE U magnitude_bits(F value) {
  return Lanes<F>::bits(value) & U(0x7fffffffU);
}

// Returns 1 / scale, for a power of two, without the wait for a division.
DW_INLINE float inverse_of(float scale) {
  return Lanes<float>::from_bits(0x7f000000U - Lanes<float>::bits(scale));
}

// A code for magnitudes: the exponent and three mantissa bits of 1 + magnitude / scale.
//
// Its error is relative, so a small moment beside a large one keeps the ratio that Adam steps by.
// The added 1 gives an exact zero without subnormal floats, which are slow.
template <uint32_t kOctaves>
struct MagnitudeCode {
  static constexpr uint32_t kTop = (8 * kOctaves) - 1;
  // Twice the coded value is a float whose bits 20 to 27 are the code itself.
  static constexpr uint32_t kTwo = 0x40000000U;
  static constexpr int kDroppedBits = 20;

  // Returns the least power of two at which the top code covers `largest`, the bits of a magnitude.
  // A scale that followed it closely would shift the codes' values, and so add noise, at every
  // step.
  DW_INLINE static float scale_for(uint32_t largest) {
    using L = Lanes<float>;
    // A little under the top code's value, so that no rounding goes past that code.
    constexpr float kTopValue = 1.874F * static_cast<float>(1U << (kOctaves - 1));
    constexpr uint32_t kInfinity = 0x7f800000U;
    constexpr uint32_t kLeast = 0x03800000U;  // 2^-120, so that 1 / scale is finite
    const uint32_t exact =
        lesser(magnitude_bits(L::from_bits(largest) * (1 / kTopValue)), kInfinity);
    return L::from_bits(greater((exact + 0x7fffffU) & kInfinity, kLeast));
  }

  template <class F, class U>
  DW_INLINE static F decode(U code, float scale) {
    return fma(Lanes<F>::from_bits((code << kDroppedBits) | U(kTwo)), F(scale / 2), F(-scale));
  }

  // `fraction`, in units of 2^-20 of a step, is added before the
  // value is truncated.
  template <class F, class U>
  DW_INLINE static U encode(F magnitude, float inverse_scale, U fraction) {
    const U bits = Lanes<F>::bits(fma(magnitude, F(2 * inverse_scale), F(2.0F)));
    return ((bits + fraction) >> kDroppedBits) & U(kTop);
  }
};

// The first moment's code: a sign in the top bit, and 16 octaves.
struct MeanCode : MagnitudeCode<16> {
  template <class F, class U>
  DW_INLINE static F decode(U code, float scale) {
    const F magnitude = MagnitudeCode::decode<F>(code & U(kTop), scale);
    return Lanes<F>::from_bits(Lanes<F>::bits(magnitude) | ((code << 24) & U(0x80000000U)));
  }

  template <class F, class U>
  DW_INLINE static U encode(F value, float inverse_scale, U fraction) {
    const F magnitude = Lanes<F>::from_bits(magnitude_bits(value));
    const U sign = (Lanes<F>::bits(value) >> 24) & U(0x80U);
    return MagnitudeCode::encode(magnitude, inverse_scale, fraction) | sign;
  }
};

// The second moment's code: 32 octaves, so that its root has the range of the first moment.
struct SquareCode : MagnitudeCode<32> {
  // Only zero becomes zero. Otherwise the next step could divide a first moment by next to nothing.
  template <class F, class U>
  DW_INLINE static U encode(F value, float inverse_scale, U fraction) {
    const U least = Lanes<F>::least(Lanes<F>::bits(value), U(1U));
    return Lanes<F>::most(MagnitudeCode::encode(value, inverse_scale, fraction), least);
  }
};

}  // namespace dw
