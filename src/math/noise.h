// Random bits for stochastic rounding and dropout. They depend on the seed and the value's place
// alone, so every processor, GPU and number of threads gives the same result.
#pragma once

#include "math/scalar.h"

namespace dw {

// The constants are those of Chris Wellons's lowbias32, which is in the public domain.
template <class U>
DW_INLINE U scrambled(U bits) {
  bits = (bits ^ (bits >> 16)) * U(0x7feb352dU);
  bits = (bits ^ (bits >> 15)) * U(0x846ca68bU);
  return bits ^ (bits >> 16);
}

struct Rounding {
  bool is_stochastic;
  uint32_t seed;

  [[nodiscard]] DW_INLINE uint32_t key_of(int64_t group) const {
    return scrambled(seed + scrambled(static_cast<uint32_t>(group)));
  }

  // A fraction in units of 2^-32, for rounding by adding it and cutting off.
  template <class U>
  [[nodiscard]] DW_INLINE U offset(uint32_t key, U column) const {
    return is_stochastic ? scrambled(U(key) + column) : U(0x80000000U);
  }
};

struct Dropout {
  Rounding noise;
  uint32_t threshold;  // in units of 2^-31; 0 turns it off
  float scale;

  // `key` is the row's.
  template <class F, class U>
  [[nodiscard]] DW_INLINE F apply(F value, uint32_t key, U column) const {
    using L = Lanes<F>;
    if (threshold == 0) return value;
    const U chance = noise.offset(key, column) >> 1;
    return value * L::from_bits(L::below(chance, U(threshold), U(0U), L::bits(F(scale))));
  }
};

}  // namespace dw
