// Argument checks for the sizes and arrays of inference and quantizer calls. Each returns the
// checked value, or throws an error that names the argument.
#pragma once

#include <cstdint>

#include "deepwheel.h"
#include "math/values.h"

namespace dw {

// The largest width, batch or length. It is low enough that no product of two overflows.
constexpr int64_t kMaxCount = INT32_MAX;

// The element types that an argument may have.
enum class Holds : uint8_t { kFloats, kFloatsOrBool };

int64_t checked_count(const char* name, int64_t count, int64_t least = 1, int64_t most = kMaxCount);

// Returns size * count, the size of an array, if it is at most kMaxSize.
int64_t checked_size(const char* name, int64_t size, int64_t count);

Dtype checked_dtype(const char* name, int64_t type, Holds holds = Holds::kFloats);
Values optional_values(const char* name, const dw_values& given, Holds holds = Holds::kFloats);
Values required_values(const char* name, const dw_values& given, Holds holds = Holds::kFloats);

void require_equal(const char* name, const char* what, int64_t given, int64_t needed);
void check_multiple(const char* name, int64_t count, int64_t unit);
char* aligned(const char* name, void* address, int64_t unit);

// Checks an array that must be aligned to four values.
Values in_quads(const char* name, const dw_values& given);

// Checks a view that may be absent. An absent one comes back with all strides 0.
View optional_view(const char* name, const dw_view& given, Holds holds = Holds::kFloats);
// As optional_view(), but each row must be contiguous.
View optional_dense_rows(const char* name, const dw_view& given);

}  // namespace dw
