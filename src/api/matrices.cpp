#include "api/matrices.h"

#include <algorithm>
#include <array>
#include <string>
#include <utility>

#include "api/arrays.h"
#include "core/error.h"
#include "core/sizes.h"

namespace dw {
namespace {

static_assert(static_cast<int>(Format::kInt8) == DW_INT8 &&
              static_cast<int>(Format::kInt4) == DW_INT4 &&
              static_cast<int>(Format::kMinifloats) == DW_MINIFLOATS &&
              kGroupUnit == DW_GROUP_UNIT);

constexpr int64_t kMaxGroupSize = int64_t{1} << 30;

Weights float_weights(const char* name, const dw_matrix& given) {
  const Values values = required_values(name, given.weights);
  if (given.scales.data != nullptr) refuse("only quantized weights have scales");
  return {.format = static_cast<Format>(values.type),
          .width = static_cast<int32_t>(given.inputs),
          .group_size = static_cast<int32_t>(given.inputs),
          .codes = values.data,
          .code_stride = given.inputs * bytes_of(values.type),
          .groups_per_row = 1};
}

Weights integer_weights(const char* name, const dw_matrix& given) {
  const bool is_int4 = given.weights.type == DW_INT4;
  const int64_t row = is_int4 ? divide_up(given.inputs, kGroupUnit) * kGroupUnit : given.inputs;
  const int64_t size = checked_count("group_size", given.group_size, 1, row);
  check_multiple("a row of weights", row, size);
  if (size != row) check_multiple("group_size", size, kGroupUnit);
  const Values scales = required_values("scales", given.scales);
  return {.format = static_cast<Format>(given.weights.type),
          .scale_type = scales.type,
          .width = static_cast<int32_t>(given.inputs),
          .group_size = static_cast<int32_t>(size),
          .codes = aligned(name, given.weights.data, 1),
          .scales = scales.data,
          .code_stride = is_int4 ? size / 2 : size,
          .scale_stride = bytes_of(scales.type),
          .groups_per_row = static_cast<int32_t>(row / size)};
}

Weights minifloat_weights(const dw_matrix& given) {
  check_multiple("a row of weights", given.inputs, kQuad);
  const int64_t size = checked_count("group_size", given.group_size, 1, kMaxGroupSize);
  const Packed packed = checked_packed({.codes = given.weights.data,
                                        .scales = given.scales.data,
                                        .code_stride = given.code_stride,
                                        .scale_stride = given.scale_stride,
                                        .groups = divide_up(given.outputs * given.inputs, size),
                                        .group_size = size,
                                        .exponent_bits = given.exponent_bits,
                                        .mantissa_bits = given.mantissa_bits,
                                        .has_zero = given.has_zero});
  return {.format = Format::kMinifloats,
          .scale_type = Dtype::kFloat32,
          .width = static_cast<int32_t>(given.inputs),
          .group_size = packed.group_size,
          .minifloat = packed.format,
          .codes = packed.codes,
          .scales = packed.scales,
          .code_stride = packed.code_stride,
          .scale_stride = packed.scale_stride};
}

Weights checked_weights(const char* name, const dw_matrix& given) {
  if (given.weights.type == DW_MINIFLOATS) return minifloat_weights(given);
  const bool is_integer = given.weights.type == DW_INT8 || given.weights.type == DW_INT4;
  return is_integer ? integer_weights(name, given) : float_weights(name, given);
}

}  // namespace

Packed checked_packed(const dw_packed& given) {
  using Widths = std::pair<int64_t, int64_t>;
  constexpr std::array<Widths, 5> kFormats{{{2, 1}, {3, 2}, {4, 3}, {5, 2}, {4, 7}}};
  if (std::ranges::count(kFormats, Widths{given.exponent_bits, given.mantissa_bits}) == 0) {
    refuse("the format is none of E2M1, E3M2, E4M3, E5M2 and E4M7");
  }
  const Minifloat format{.exponent_bits = static_cast<int32_t>(given.exponent_bits),
                         .mantissa_bits = static_cast<int32_t>(given.mantissa_bits),
                         .has_zero = given.has_zero != 0};
  check_multiple("group_size", checked_count("group_size", given.group_size, 1, kMaxGroupSize), 8);
  checked_count("groups", given.groups, 1, kMaxSize / given.group_size);
  const int64_t unit = format.bits() == 6 ? 2 : 4;
  const auto stride = [&](const char* name, int64_t bytes, int64_t least) {
    check_multiple(name, checked_count(name, bytes, least, 2 * kMaxSize / given.groups), unit);
    return bytes;
  };
  return {
      .format = format,
      .codes = aligned("codes", given.codes, unit),
      .scales = aligned("scales", given.scales, unit),
      .code_stride = stride("code_stride", given.code_stride, given.group_size * format.bits() / 8),
      .scale_stride = stride("scale_stride", given.scale_stride, 4),
      .groups = given.groups,
      .group_size = static_cast<int32_t>(given.group_size)};
}

Matrix required_matrix(const char* name, const dw_matrix& given, int64_t inputs) {
  checked_size(name, checked_count("outputs", given.outputs),
               checked_count("inputs", given.inputs, 1, kMaxGroupSize));
  require_equal(name, "inputs", given.inputs, inputs);
  return {.weights = checked_weights(name, given),
          .bias = optional_values("bias", given.bias),
          .outputs = given.outputs};
}

}  // namespace dw
