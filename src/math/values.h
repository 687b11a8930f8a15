// Scalar access to arrays and strided views whose element type is known only at run time.
#pragma once

#include "core/dtype.h"
#include "math/scalar.h"

namespace dw {

// Converts a float16 or bfloat16 code to a float. Every GPU has instructions for float16. bfloat16
// has none before compute capability 8.0, and hardly needs them.
DW_INLINE float widen(uint32_t code, Dtype type) {
  if (type == Dtype::kBfloat16) return widen_bfloat16<float>(code);
#ifdef __CUDA_ARCH__
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<uint16_t>(code)));
  return value;
#else
  return widen_float16<float>(code);
#endif
}

// Rounds a float to a float16 or bfloat16 code.
DW_INLINE uint32_t narrow(float value, Dtype type) {
  if (type == Dtype::kBfloat16) return narrow_bfloat16(value);
#ifdef __CUDA_ARCH__
  uint16_t code;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(code) : "f"(value));
  return code;
#else
  return narrow_float16(value);
#endif
}

// read() and write() move one T. On a CPU the address may be unaligned, but on a GPU it may not.
#ifdef __CUDACC_RTC__
template <class T>
DW_INLINE T read(const char* from) {
  return *reinterpret_cast<const T*>(from);
}

template <class T>
DW_INLINE void write(char* to, T value) {
  *reinterpret_cast<T*>(to) = value;
}
#else
template <class T>
DW_INLINE T read(const char* from) {
  T value;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  __builtin_memcpy(static_cast<void*>(&value), from, sizeof value);
  return value;
}

template <class T>
DW_INLINE void write(char* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}
#endif

// A dense array, as a pointer and an element type.
struct Values {
  char* data;  // null if absent
  Dtype type;

  DW_INLINE explicit operator bool() const { return data != nullptr; }

  // Returns the array that starts at `index`.
  [[nodiscard]] DW_INLINE Values from(int64_t index) const {
    return {data + (index * bytes_of(type)), type};
  }

  [[nodiscard]] DW_INLINE float at(int64_t index) const {
    if (type == Dtype::kFloat32) return read<float>(data + (index * 4));
    if (type >= Dtype::kInt8) return read<int8_t>(data + index);
    return widen(read<uint16_t>(data + (index * 2)), type);
  }

  // Stores one value. The type must be a floating-point one.
  DW_INLINE void set(int64_t index, float value) const {
    if (type == Dtype::kFloat32) {
      write(data + (index * 4), value);
    } else {
      write(data + (index * 2), static_cast<uint16_t>(narrow(value, type)));
    }
  }
};

// Three numbers over the row dimensions of a View: an index, a shape or strides.
struct RowIndex {
  int64_t outer;
  int64_t middle;
  int64_t inner;
};

// A strided view of rows, indexed in three dimensions. A stride of 0 broadcasts.
struct View {
  Values values;
  RowIndex strides;
  int64_t column_stride;

  DW_INLINE explicit operator bool() const { return values.data != nullptr; }

  [[nodiscard]] DW_INLINE Values row(RowIndex at) const {
    return values.from((at.outer * strides.outer) + (at.middle * strides.middle) +
                       (at.inner * strides.inner));
  }
};

}  // namespace dw
