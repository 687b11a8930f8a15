// The CPU back end for optimizer steps.
#pragma once

#include <span>

#include "deepwheel.h"
#include "math/lamb.h"
#include "math/update.h"

namespace dw::cpu {

// Runs an optimizer step. It is defined for Adam, AdamRollback, Adagrad and Lion.
template <class Rule>
void update(std::span<const Update<Rule>> updates, const dw_executor& executor);

// Runs a LAMB step. `trust` receives each tensor's trust ratio.
void update(std::span<const Update<Lamb>> updates, float* trust, const dw_executor& executor);

}  // namespace dw::cpu
