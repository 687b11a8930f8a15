// Counter-based random bits for stochastic rounding and dropout. They depend only on the seed and
// the value's position, so every processor, GPU and number of threads gives the same result.
#pragma once

#include "math/scalar.h"

namespace dw {

// Hashes 32 bits. The constants are those of Chris Wellons's lowbias32 (public domain).
template <class U>
DW_INLINE U scrambled(U bits) {
  bits = (bits ^ (bits >> 16)) * U(0x7feb352dU);
  bits = (bits ^ (bits >> 15)) * U(0x846ca68bU);
  return bits ^ (bits >> 16);
}

// The rounding mode: to nearest, or stochastic.
struct Rounding {
  bool is_stochastic;
  uint32_t seed;

  // Returns the random key of a group or row, for offset().
  [[nodiscard]] DW_INLINE uint32_t key_of(int64_t group) const {
    return scrambled(seed + scrambled(static_cast<uint32_t>(group)));
  }

  // Returns the fraction to add before truncating, in units of 2^-32: random, or else one half.
  template <class U>
  [[nodiscard]] DW_INLINE U offset(uint32_t key, U column) const {
    return is_stochastic ? scrambled(U(key) + column) : U(0x80000000U);
  }
};

// Dropout: dw_dropout, checked.
struct Dropout {
  Rounding noise;
  uint32_t threshold;  // the probability of a drop, in units of 2^-31; 0 turns dropout off
  float scale;         // multiplies the values that are kept

  // Multiplies `value` by 0 or by the scale. `key` is noise.key_of(row).
  template <class F, class U>
  [[nodiscard]] DW_INLINE F apply(F value, uint32_t key, U column) const {
    using L = Lanes<F>;
    if (threshold == 0) return value;
    const U chance = noise.offset(key, column) >> 1;
    return value * L::from_bits(L::below(chance, U(threshold), U(0U), L::bits(F(scale))));
  }
};

}  // namespace dw
