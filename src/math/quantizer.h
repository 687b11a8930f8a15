// Integer quantization: rounding to evenly spaced levels, in groups that share a step (the scale).
#pragma once

#include "math/minifloat.h"

namespace dw {

// The minimum and maximum of a group's values. A NaN counts as both infinities.
template <class F>
struct Extent {
  F low;
  F high;

  DW_INLINE static Extent of(F value) {
    using L = Lanes<F>;
    using U = typename L::Bits;
    const auto unless_nan = [&](uint32_t bits) {
      return L::from_bits(
          L::below(U(kInfinityBits), magnitude_bits(value), U(bits), L::bits(value)));
    };
    return {.low = unless_nan(kInfinityBits | kSignBit), .high = unless_nan(kInfinityBits)};
  }

  [[nodiscard]] DW_INLINE Extent with(Extent other) const {
    return {.low = select(other.low < low, other.low, low),
            .high = select(other.high > high, other.high, high)};
  }
};

// The quantization levels of one group. A value is level * step + origin.
struct Grid {
  float factor;  // 1 / step
  float step;
  float origin;
  float lowest;  // the range of levels
  float highest;

  // Quantizes a value, rounding by an offset from Rounding::offset().
  // A NaN goes to the lowest level. Its group's step is NaN too.
  template <class F, class U = typename Lanes<F>::Bits>
  [[nodiscard]] DW_INLINE F level(F value, U offset) const {
    // Adding this leaves no room for a fraction, and so rounds to the nearest, ties to even.
    constexpr float kWhole = 0x1.8p23F;
    const F nudge = Lanes<F>::from_bits((offset >> 9) | U(0x3f800000U)) - F(1.5F);
    const F exact = ((value - F(origin)) * F(factor)) + nudge;
    const F raised = select(exact > F(lowest), exact, F(lowest));
    return (select(raised < F(highest), raised, F(highest)) + F(kWhole)) - F(kWhole);
  }

  template <class F>
  [[nodiscard]] DW_INLINE F value(F level) const {
    return (level * F(step)) + F(origin);
  }
};

// An array of int4 or int8 codes: dw_integers, checked.
// There are no gaps between groups. The first of a pair of int4 codes is the high nibble.
struct IntegerGroups {
  char* codes;
  float* parameters;  // for each group its step and, if asymmetric, its origin
  int64_t groups;
  int64_t group_size;
  int32_t bits;
  bool is_asymmetric;
  bool is_unsigned;

  // Returns a group's stored step and origin, which is all that Grid::value() needs.
  [[nodiscard]] DW_INLINE Grid grid_of(int64_t group) const {
    const float* const found = parameters + (is_asymmetric ? 2 * group : group);
    return {.step = found[0], .origin = is_asymmetric ? found[1] : 0.0F};
  }

  DW_INLINE void store(int64_t group, const Grid& grid) const {
    parameters[is_asymmetric ? 2 * group : group] = grid.step;
    if (is_asymmetric) parameters[(2 * group) + 1] = grid.origin;
  }

  // Returns the level in the low bits of `code`, sign-extended unless the codes are unsigned.
  [[nodiscard]] DW_INLINE float level_of(int32_t code) const {
    const int32_t sign = is_unsigned ? 0 : 1 << (bits - 1);
    return static_cast<float>(((code & ((1 << bits) - 1)) ^ sign) - sign);
  }

  [[nodiscard]] DW_INLINE float level_at(int64_t index) const {
    if (bits == 8) return level_of(read<uint8_t>(codes + index));
    return level_of(read<uint8_t>(codes + (index / 2)) >> (index % 2 == 0 ? 4 : 0));
  }
};

DW_INLINE uint8_t byte_of(float level) { return static_cast<uint8_t>(static_cast<int32_t>(level)); }

DW_INLINE uint8_t byte_of(float first, float second) {
  return static_cast<uint8_t>((byte_of(first) << 4) | (byte_of(second) & 0xf));
}

// A job that quantizes floats to integers: dw_quantizing, checked.
// With no codes to write it is fake quantization: each value is replaced by that of its level.
struct Quantizing {
  Values values;
  IntegerGroups output;
  Rounding rounding;

  [[nodiscard]] DW_INLINE bool is_in_place() const { return output.codes == nullptr; }

  // Chooses a group's levels from its minimum and maximum.
  [[nodiscard]] DW_INLINE Grid grid_for(Extent<float> extent) const {
    const float largest = greater(extent.high, -extent.low);
    const auto half = static_cast<float>(1 << (output.bits - 1));
    Grid grid{.step = Lanes<float>::from_bits(kNanBits), .lowest = -half, .highest = half - 1};
    if (magnitude_bits(largest) >= kInfinityBits) return grid;

    // Halved before they are combined, so that neither overflows.
    float reach = output.is_asymmetric ? (extent.high / 2) - (extent.low / 2) : largest;
    if (output.is_asymmetric) grid.origin = (extent.high / 2) + (extent.low / 2);
    if (is_in_place()) {
      reach += 1e-5F / 2;  // DeepSpeed's margin
      if (output.is_asymmetric) grid = {.origin = extent.low, .lowest = 0, .highest = 2 * half};
    }
    grid.factor = reach > 0 ? lesser(half / reach, 0x1p126F) : 1.0F;
    grid.step = 1 / grid.factor;
    return grid;
  }
};

// A job that dequantizes integers: dw_dequantizing, checked.
// The input's groups fall into equal parts, and the output is their sum.
struct Dequantizing {
  IntegerGroups input;
  int64_t parts;
  Values output;

  [[nodiscard]] DW_INLINE int64_t groups() const { return input.groups / parts; }
};

}  // namespace dw
