// Argument checks for arrays of minifloats and for matrices of weights.
#pragma once

#include "deepwheel_inference.h"
#include "math/matmul.h"

namespace dw {

Packed checked_packed(const dw_packed& given);

// Checks a matrix that takes rows of `inputs` values.
Matrix required_matrix(const char* name, const dw_matrix& given, int64_t inputs);

}  // namespace dw
