#pragma once

#include "cpu/isa.h"
#include "math/backward.h"
#include "math/rowwise.h"

namespace dw::cpu {

template <Isa kIsa>
void map_row_range(const Rowwise& rowwise, int64_t first, int64_t last);

template <Isa kIsa>
void backward_task(const Backward& call, int64_t task);

}  // namespace dw::cpu
