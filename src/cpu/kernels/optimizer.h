// The interface of the CPU optimizer kernels.
#pragma once

#include "cpu/isa.h"
#include "math/lamb.h"
#include "math/update.h"

namespace dw::cpu {

// Applies a rule to one chunk. A value's result does not depend on where in the chunk it lies.
template <Isa kIsa, class Rule>
void update_chunk(const Rule& rule, const Operands& operands);

// Runs LAMB's first pass: returns the chunk's sums of squares, and writes nothing.
template <Isa kIsa>
LambNorms measure_chunk(const Lamb& rule, const Operands& operands);

}  // namespace dw::cpu
