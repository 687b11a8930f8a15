// Computes an optimizer rule's coefficients from a group's hyperparameters and the step count.
#pragma once

#include "deepwheel.h"
#include "math/adagrad.h"
#include "math/adam.h"
#include "math/lamb.h"
#include "math/lion.h"

namespace dw {

// Returns the rule for one step, or refuses settings that the rule cannot honour.
template <class Rule>
Rule make_rule(const dw_options& options, int64_t step);

template <>
Adam make_rule(const dw_options& options, int64_t step);
template <>
AdamRollback make_rule(const dw_options& options, int64_t step);
template <>
Adagrad make_rule(const dw_options& options, int64_t step);
template <>
Lion make_rule(const dw_options& options, int64_t step);
template <>
Lamb make_rule(const dw_options& options, int64_t step);

}  // namespace dw
