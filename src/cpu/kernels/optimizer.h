// The interface of the CPU optimizer kernels.
#pragma once

#include "cpu/isa.h"
#include "cpu/optimizer.h"
#include "math/adam.h"
#include "math/lamb.h"
#include "math/update.h"

namespace dw::cpu {

// Applies a rule to one chunk. A value's result does not depend on where in the chunk it lies.
template <Isa kIsa, class Rule>
void update_chunk(const Rule& rule, const Operands& operands);

// Applies Adam to a chunk whose moments are in blocks.
template <Isa kIsa>
void update_blocks_chunk(const Adam& rule, const Operands& operands);

// These convert the block whose first value is at `start`.
template <Isa kIsa>
void pack_block(const Moments& moments, int64_t start);
template <Isa kIsa>
void unpack_block(const Moments& moments, int64_t start);

// Runs part of a job, and returns the sum of squares of that part of its result.
template <Isa kIsa>
float add_gradient_chunk(const GradientSum& job, int64_t start, int64_t count);

// Runs LAMB's first pass: returns the chunk's sums of squares, and writes nothing.
template <Isa kIsa>
LambNorms measure_chunk(const Lamb& rule, const Operands& operands);

}  // namespace dw::cpu
