// The formats in which a matrix of weights is stored, and the value of one weight in each.
#pragma once

#include "math/fp_quantizer.h"
#include "math/values.h"

namespace dw {

// Numbered as in deepwheel_inference.h.
enum class Format : uint8_t {
  kFloat32 = 0,
  kFloat16 = 1,
  kBfloat16 = 2,
  kInt8 = 3,
  kInt4 = 5,
  kMinifloats = 6
};

// A group of integer weights is a multiple of this many columns, unless it is a whole row of int8.
constexpr int kGroupUnit = 32;

// An int4 code is its value plus this.
constexpr int kInt4Offset = 8;

// One output's weights.
struct WeightRow {
  char* codes;    // of the group that the row starts in
  char* scales;   // likewise
  uint32_t skew;  // the row's first column in that group. Only minifloat groups span rows.
};

// The weights of a dw_matrix, checked: [outputs, width], in groups that share a scale.
struct Weights {
  Format format;
  Dtype scale_type;
  int32_t width;
  int32_t group_size;  // a whole row, for floats
  Minifloat minifloat;
  char* codes;
  char* scales;         // null for floats
  int64_t code_stride;  // in bytes, from one group to the next
  int64_t scale_stride;
  int32_t groups_per_row;  // 0 for minifloats

  [[nodiscard]] DW_INLINE bool is_float() const { return format < Format::kInt8; }
  [[nodiscard]] DW_INLINE int64_t row_bytes() const { return groups_per_row * code_stride; }

  // Whether one kernel can read both.
  [[nodiscard]] DW_INLINE bool is_like(const Weights& other) const {
    return format == other.format && scale_type == other.scale_type &&
           group_size == other.group_size && code_stride == other.code_stride &&
           scale_stride == other.scale_stride &&
           minifloat.exponent_bits == other.minifloat.exponent_bits &&
           minifloat.mantissa_bits == other.minifloat.mantissa_bits &&
           minifloat.has_zero == other.minifloat.has_zero;
  }

  // Returns floats as an array, from an output's row on.
  [[nodiscard]] DW_INLINE Values values_from(int64_t output) const {
    return {codes + (output * row_bytes()), static_cast<Dtype>(format)};
  }

  // Returns minifloats as an array. It has no count of groups.
  [[nodiscard]] DW_INLINE Packed packed() const {
    return {.format = minifloat,
            .codes = codes,
            .scales = scales,
            .code_stride = code_stride,
            .scale_stride = scale_stride,
            .groups = 0,
            .group_size = group_size};
  }

  [[nodiscard]] DW_INLINE WeightRow row(int64_t output) const {
    const Place place = format == Format::kMinifloats ? packed().place_of(output * width)
                                                      : Place{output * groups_per_row, 0};
    return {.codes = codes + (place.group * code_stride),
            .scales = scales + (place.group * scale_stride),
            .skew = static_cast<uint32_t>(place.column)};
  }

  // Returns a column's place, counted from the group that its row starts in.
  [[nodiscard]] DW_INLINE Place place_in(WeightRow row, int32_t column) const {
    const uint32_t index = row.skew + static_cast<uint32_t>(column);
    const auto size = static_cast<uint32_t>(group_size);
    return {index / size, static_cast<int32_t>(index % size)};
  }

  // Returns one weight. The kernels have faster loaders for each format.
  [[nodiscard]] DW_INLINE float at(WeightRow row, int32_t column) const {
    if (is_float()) return Values{row.codes, static_cast<Dtype>(format)}.at(column);
    const Place place = place_in(row, column);
    if (format == Format::kMinifloats) return minifloat_at(row, place);
    const float scale = Values{row.scales, scale_type}.at(place.group);
    if (format == Format::kInt8)
      return scale * static_cast<float>(read<int8_t>(row.codes + column));
    const int code = (read<uint8_t>(row.codes + (column / 2)) >> (4 * (column % 2))) & 15;
    return scale * static_cast<float>(code - kInt4Offset);
  }

 private:
  [[nodiscard]] DW_INLINE float minifloat_at(WeightRow row, Place place) const {
    const int64_t first = int64_t{place.column} * minifloat.bits();
    const auto byte_of = [&](int64_t bit) -> uint32_t {
      return read<uint8_t>(row.codes + (place.group * code_stride) + (bit / 8));
    };
    const uint32_t code = (byte_of(first) | (byte_of(first + minifloat.bits() - 1) << 8));
    const char* const scale = row.scales + (place.group * scale_stride);  // aligned to 2 bytes
    const uint32_t bits = read<uint16_t>(scale) | (uint32_t{read<uint16_t>(scale + 2)} << 16);
    return minifloat.decode<float>(code >> (first % 8)) * Lanes<float>::from_bits(bits);
  }
};

}  // namespace dw
