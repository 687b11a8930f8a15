// Brings a matmul's input into the form that the kernels read.
#pragma once

#include <functional>

#include "cpu/kernels/matmul.h"

namespace dw::cpu {

// The fewest items that are worth a thread's while, if each has so many values.
int64_t grain_for(int64_t values);

struct MatmulInput {
  Values values;
  int64_t rows;
  int64_t width;
  Norm norm;
};

// Calls use() with the rows, as many at a time as a core's second cache holds.
void for_each_pass(const MatmulInput& input, const dw_executor& executor,
                   const std::function<void(const InputRows&)>& use);

}  // namespace dw::cpu
