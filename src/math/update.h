// One tensor's part of an optimizer step, checked and ready for a back end.
#pragma once

#include "core/dtype.h"
#include "core/portable.h"
#include "math/moment_blocks.h"
#include "math/noise.h"

namespace dw {

// The random bits of one value in one step, as fractions for stochastic rounding: of 16 bits for
// bfloat16, and of 20 for codes. They overlap, but each has high bits of its own.
template <class U>
struct Fractions {
  U bits;

  [[nodiscard]] DW_INLINE U param() const { return bits & U(0xffffU); }
  [[nodiscard]] DW_INLINE U mean() const { return (bits >> 8) & U(0xffffU); }
  [[nodiscard]] DW_INLINE U square() const { return bits >> 16; }
  [[nodiscard]] DW_INLINE U mean_code() const { return bits & U(0xfffffU); }
  [[nodiscard]] DW_INLINE U square_code() const { return bits >> 12; }

  // In a MomentBlock only the first kHashed values get a hash, which would take a fifth of a step.
  // Each later run of as many adds a constant to those bits, and is just as uniform.
  static constexpr uint32_t kHashed = 64;
  [[nodiscard]] DW_INLINE Fractions of_run(uint32_t run) const {
    return {bits + U(run * 0x9e3779b1U)};
  }
};

// The arrays of one parameter: dw_parameter, checked.
struct Operands {
  char* param;
  const char* grad;
  char* mean;    // null if the rule has none; for int8 state, the blocks of both moments
  char* square;  // null if the rule has none, and for int8 state
  char* copy;    // null unless asked for
  int64_t size;
  uint32_t noise;  // the counter from which the first value's random bits come
  Dtype param_type;
  Dtype grad_type;
  Dtype state_type;
  Dtype copy_type;
  bool is_stochastic;  // for bfloat16. int8 state always rounds stochastically.
  bool is_copy_only;   // Nothing else is written.

  [[nodiscard]] DW_INLINE bool has_blocks() const { return state_type == Dtype::kInt8; }
  [[nodiscard]] DW_INLINE MomentBlock& block_at(int64_t index) const {
    return reinterpret_cast<MomentBlock*>(mean)[index / kValuesInBlock];
  }

  template <class U>
  [[nodiscard]] DW_INLINE Fractions<U> fractions_at(U index) const {
    return {scrambled(U(noise) + index)};
  }

  // Returns the operands for at most `count` values from `start` on, which must start a block.
  [[nodiscard]] DW_INLINE Operands slice(int64_t start, int64_t count) const {
    const int64_t state_bytes = has_blocks() ? start / kValuesInBlock * int64_t{sizeof(MomentBlock)}
                                             : start * bytes_of(state_type);
    Operands part = *this;
    part.size = size - start < count ? size - start : count;
    part.noise += static_cast<uint32_t>(start);
    part.param += start * bytes_of(param_type);
    part.grad += start * bytes_of(grad_type);
    if (mean != nullptr) part.mean += state_bytes;
    if (square != nullptr) part.square += state_bytes;
    if (copy != nullptr) part.copy += start * bytes_of(copy_type);
    return part;
  }
};

struct AdamRollback;
struct Lamb;

// Whether a rule offers stochastic rounding.
template <class Rule>
constexpr bool kMayBeStochastic = true;
template <>
inline constexpr bool kMayBeStochastic<AdamRollback> = false;
template <>
inline constexpr bool kMayBeStochastic<Lamb> = false;

// One parameter's arrays, with the rule that updates them.
template <class Rule>
struct Update {
  Rule rule;
  Operands operands;
};

}  // namespace dw
