// Prepares a CPU matmul's input as the InputRows that the kernels read.
#pragma once

#include <functional>

#include "cpu/kernels/matmul.h"

namespace dw::cpu {

// Returns the grain size: the fewest items worth a thread's while, if each has `values` values.
int64_t grain_for(int64_t values);

// A matmul's input, [rows, width], and the norm to apply to it.
struct MatmulInput {
  Values values;
  int64_t rows;
  int64_t width;
  Norm norm;
};

// Calls use() with the converted rows, as many at a time as a core's L2 cache holds.
void for_each_pass(const MatmulInput& input, const dw_executor& executor,
                   const std::function<void(const InputRows&)>& use);

}  // namespace dw::cpu
