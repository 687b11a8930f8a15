// The FP quantizer's data layout and jobs: minifloats packed in groups that share a scale.
#pragma once

#include "math/minifloat.h"

namespace dw {

// A value's position, as its group and its column there. Advancing it needs no division.
struct Place {
  int64_t group;
  int32_t column;
};

// An array of packed minifloats: dw_packed, checked.
struct Packed {
  Minifloat format;
  char* codes;
  char* scales;
  int64_t code_stride;  // in bytes, from one group to the next
  int64_t scale_stride;
  int64_t groups;
  int32_t group_size;

  [[nodiscard]] DW_INLINE Place place_of(int64_t index) const {
    const int64_t group = index / group_size;
    return {group, static_cast<int32_t>(index - (group * group_size))};
  }

  // Returns `place` advanced by `step`.
  [[nodiscard]] DW_INLINE Place after(Place place, Place step) const {
    const int32_t column = place.column + step.column;
    const bool wraps = column >= group_size;
    return {place.group + step.group + (wraps ? 1 : 0), wraps ? column - group_size : column};
  }

  // Returns the address of the codes at `place`, whose column is a multiple of four.
  [[nodiscard]] DW_INLINE char* codes_at(Place place) const {
    const uint32_t quad = static_cast<uint32_t>(place.column) / kQuad;
    const uint32_t offset = quad * static_cast<uint32_t>(format.bits() / 2);
    return codes + (place.group * code_stride) + offset;
  }

  [[nodiscard]] DW_INLINE char* scale_at(int64_t group) const {
    return scales + (group * scale_stride);
  }
};

// A job that quantizes floats to minifloats: dw_packing, checked.
struct Packing {
  Values input;
  Packed output;
  Rounding rounding;
};

// A job that dequantizes minifloats: dw_unpacking, checked.
// The input is taken as rows of `width` values. Without indexes it is one row.
struct Unpacking {
  Packed input;
  Values output;
  const int64_t* indexes;
  int64_t rows;
  int64_t width;

  // Returns where an output row starts in the input. The result is negative for an index out of
  // range, whose row then becomes NaN.
  [[nodiscard]] DW_INLINE int64_t start_of(int64_t row) const {
    if (indexes == nullptr) return 0;
    const int64_t index = indexes[row];
    return index >= 0 && index < input.groups * input.group_size / width ? index * width : -1;
  }
};

}  // namespace dw
