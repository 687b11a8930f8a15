// One tensor's part of an optimizer step, checked and ready for a back end.
#pragma once

#include "core/dtype.h"
#include "core/portable.h"

namespace dw {

// The arrays of one parameter: dw_parameter, checked.
struct Operands {
  char* param;
  const char* grad;
  char* mean;    // null if the rule has none
  char* square;  // likewise
  char* copy;    // null unless asked for
  int64_t size;
  Dtype param_type;
  Dtype grad_type;
  Dtype state_type;
  Dtype copy_type;

  // Returns the operands for at most `count` values, from `start` on.
  [[nodiscard]] DW_INLINE Operands slice(int64_t start, int64_t count) const {
    Operands part = *this;
    part.size = size - start < count ? size - start : count;
    part.param += start * bytes_of(param_type);
    part.grad += start * bytes_of(grad_type);
    if (mean != nullptr) part.mean += start * bytes_of(state_type);
    if (square != nullptr) part.square += start * bytes_of(state_type);
    if (copy != nullptr) part.copy += start * bytes_of(copy_type);
    return part;
  }
};

// One parameter's arrays, with the rule that updates them.
template <class Rule>
struct Update {
  Rule rule;
  Operands operands;
};

}  // namespace dw
