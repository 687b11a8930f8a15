// The interface of the CPU row-wise kernels, forward and backward.
#pragma once

#include "cpu/isa.h"
#include "math/backward.h"
#include "math/rowwise.h"

namespace dw::cpu {

// Runs a row-wise operation on the rows from `first` up to `last`.
template <Isa kIsa>
void map_row_range(const Rowwise& rowwise, int64_t first, int64_t last);

// Runs the backward pass over one task's rows.
template <Isa kIsa>
void backward_task(const Backward& call, int64_t task);

}  // namespace dw::cpu
