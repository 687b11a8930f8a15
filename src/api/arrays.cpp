// Argument checks for counts, types, arrays and views.
#include "api/arrays.h"

#include <string>

#include "core/error.h"
#include "core/sizes.h"

namespace dw {

static_assert(static_cast<int>(Dtype::kInt8) == DW_INT8 &&
              static_cast<int>(Dtype::kBool) == DW_BOOL);

int64_t checked_count(const char* name, int64_t count, int64_t least, int64_t most) {
  if (count < least || count > most) {
    refuse(std::string(name) + " is " + std::to_string(count) + ", but must be between " +
           std::to_string(least) + " and " + std::to_string(most));
  }
  return count;
}

int64_t checked_size(const char* name, int64_t size, int64_t count) {
  if (count != 0 && size > kMaxSize / count)
    refuse(std::string(name) + " has more than 2^40 values");
  return size * count;
}

Dtype checked_dtype(const char* name, int64_t type, Holds holds) {
  const bool is_known = (type >= DW_FLOAT32 && type <= DW_BFLOAT16) ||
                        (type == DW_BOOL && holds == Holds::kFloatsOrBool);
  if (!is_known) refuse(std::string(name) + " is not float32, float16 or bfloat16");
  return static_cast<Dtype>(type);
}

Values optional_values(const char* name, const dw_values& given, Holds holds) {
  if (given.data == nullptr) return {};
  return {static_cast<char*>(given.data), checked_dtype(name, given.type, holds)};
}

Values required_values(const char* name, const dw_values& given, Holds holds) {
  if (given.data == nullptr) refuse(std::string(name) + " has no memory");
  return optional_values(name, given, holds);
}

void require_equal(const char* name, const char* what, int64_t given, int64_t needed) {
  if (given == needed) return;
  refuse(std::string(name) + " has " + std::to_string(given) + " " + what +
         ", but the step needs " + std::to_string(needed));
}

void check_multiple(const char* name, int64_t count, int64_t unit) {
  if (count % unit == 0) return;
  refuse(std::string(name) + " is " + std::to_string(count) + ", but must be a multiple of " +
         std::to_string(unit));
}

char* aligned(const char* name, void* address, int64_t unit) {
  if (address == nullptr) refuse(std::string(name) + " has no memory");
  if (reinterpret_cast<int64_t>(address) % unit != 0) {
    refuse(std::string(name) + " is not aligned to " + std::to_string(unit) + " bytes");
  }
  return static_cast<char*>(address);
}

Values in_quads(const char* name, const dw_values& given) {
  const Values values = required_values(name, given);
  aligned(name, values.data, 4 * bytes_of(values.type));
  return values;
}

View optional_view(const char* name, const dw_view& given, Holds holds) {
  if (given.values.data == nullptr) return {};
  for (const int64_t stride : given.strides) checked_count("a stride", stride, 0, kMaxSize);
  const auto& [outer, middle, inner, column] = given.strides;
  return {.values = optional_values(name, given.values, holds),
          .strides = {outer, middle, inner},
          .column_stride = column};
}

View optional_dense_rows(const char* name, const dw_view& given) {
  const View view = optional_view(name, given);
  if (view && view.column_stride != 1) refuse(std::string(name) + " has gaps within its rows");
  return view;
}

}  // namespace dw
