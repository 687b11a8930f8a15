#pragma once

#include "cpu/isa.h"
#include "math/lamb.h"
#include "math/update.h"

namespace dw::cpu {

// A value's result does not depend on where in the chunk it lies.
template <Isa kIsa, class Rule>
void update_chunk(const Rule& rule, const Operands& operands);

template <Isa kIsa>
LambNorms measure_chunk(const Lamb& rule, const Operands& operands);

}  // namespace dw::cpu
