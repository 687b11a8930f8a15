#pragma once

#include <span>

#include "deepwheel.h"
#include "math/lamb.h"
#include "math/update.h"

namespace dw::cpu {

template <class Rule>
void update(std::span<const Update<Rule>> updates, const dw_executor& executor);

void update(std::span<const Update<Lamb>> updates, float* trust, const dw_executor& executor);

}  // namespace dw::cpu
