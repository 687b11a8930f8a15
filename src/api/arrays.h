// Checks of the sizes and arrays that the inference and quantizer calls take. Each names its
// argument.
#pragma once

#include <cstdint>

#include "deepwheel.h"
#include "math/values.h"

namespace dw {

// Of a width, a batch or a length, and low enough that no product of two overflows.
constexpr int64_t kMaxCount = INT32_MAX;

enum class Holds : uint8_t { kFloats, kFloatsOrInt8, kFloatsOrBool };

int64_t checked_count(const char* name, int64_t count, int64_t least = 1, int64_t most = kMaxCount);

// The size of an array, from two counts or a size and a count.
int64_t checked_size(const char* name, int64_t size, int64_t count);

Dtype checked_dtype(const char* name, int64_t type, Holds holds = Holds::kFloats);
Values optional_values(const char* name, const dw_values& given, Holds holds = Holds::kFloats);
Values required_values(const char* name, const dw_values& given, Holds holds = Holds::kFloats);

// An absent one has no strides.
View optional_view(const char* name, const dw_view& given, Holds holds = Holds::kFloats);
View optional_dense_rows(const char* name, const dw_view& given);

}  // namespace dw
