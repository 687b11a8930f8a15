// Moving values between memory, at any address, and float vectors.
//
// A format has bytes(), load() and store(), and moves a Block at a time.
#pragma once

#include <cstring>

#include "core/dtype.h"
#include "cpu/kernels/vector.h"

namespace dw::cpu {
inline namespace DW_ISA {

// Two vectors, so that 16-bit values fill a register.
struct Block {
  Floats first;
  Floats second;
};

constexpr int64_t kBlockSize = 2 * kLanes;

using Codes = uint16_t __attribute__((vector_size(kLanes * 2)));
using WideCodes = uint32_t __attribute__((vector_size(kLanes * 4)));

template <class T>
DW_INLINE T read(const char* from) {
  T value;
  std::memcpy(static_cast<void*>(&value), from, sizeof value);
  return value;
}

template <class T>
DW_INLINE void write(char* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

DW_INLINE Bits extend(Codes codes) {
  return __builtin_bit_cast(Bits, __builtin_convertvector(codes, WideCodes));
}

DW_INLINE Codes truncate(Bits bits) {
  return __builtin_convertvector(__builtin_bit_cast(WideCodes, bits), Codes);
}

struct Float32 {
  DW_INLINE static constexpr int64_t bytes() { return 4; }
  DW_INLINE static Block load(const char* from) {
    return {read<Floats>(from), read<Floats>(from + sizeof(Floats))};
  }
  DW_INLINE static void store(char* to, const Block& block) {
    write(to, block.first);
    write(to + sizeof(Floats), block.second);
  }
};

template <class Coding>
struct Narrow {
  DW_INLINE static constexpr int64_t bytes() { return 2; }
  DW_INLINE static Block load(const char* from) {
    return {Coding::widen(read<Codes>(from)), Coding::widen(read<Codes>(from + sizeof(Codes)))};
  }
  DW_INLINE static void store(char* to, const Block& block) {
    write(to, Coding::narrow(block.first));
    write(to + sizeof(Codes), Coding::narrow(block.second));
  }
};

struct Bfloat16Coding {
  DW_INLINE static Floats widen(Codes codes) { return widen_bfloat16<Floats>(extend(codes)); }
  DW_INLINE static Codes narrow(Floats values) { return truncate(narrow_bfloat16(values)); }
};

struct Float16Coding {
  DW_INLINE static Floats widen(Codes codes) {
#if defined(__AVX512BW__)
    return _mm512_cvtph_ps(__builtin_bit_cast(__m256i, codes));
#elif defined(__AVX2__)
    return _mm256_cvtph_ps(__builtin_bit_cast(__m128i, codes));
#elif defined(__aarch64__)
    return vcvt_f32_f16(__builtin_bit_cast(float16x4_t, codes));
#else
    return widen_float16<Floats>(extend(codes));
#endif
  }

  DW_INLINE static Codes narrow(Floats values) {
#if defined(__AVX512BW__)
    return __builtin_bit_cast(Codes, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
    return __builtin_bit_cast(Codes, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__aarch64__)
    return __builtin_bit_cast(Codes, vcvt_f16_f32(values));
#else
    return truncate(narrow_float16(values));
#endif
  }
};

using Float16 = Narrow<Float16Coding>;
using Bfloat16 = Narrow<Bfloat16Coding>;

// bfloat16 without shuffles: even values go to the first vector and odd ones to the second.
// Only for element-wise work whose operands all have this format. Every NaN then comes from a
// bfloat16 or is the processor's own, so rounding cannot carry it into another value.
struct InterleavedBfloat16 {
  using L = Lanes<Floats>;

  DW_INLINE static constexpr int64_t bytes() { return 2; }
  DW_INLINE static Block load(const char* from) {
    const auto pairs = read<Bits>(from);
    return {L::from_bits(pairs << 16), L::from_bits(pairs & Bits(0xffff0000U))};
  }
  DW_INLINE static void store(char* to, const Block& block) {
    write(to, (round_to_high_half(L::bits(block.first)) >> 16) |
                  (round_to_high_half(L::bits(block.second)) & Bits(0xffff0000U)));
  }
};

// Decides at run time. It serves the rare mixes of types, which would multiply the code's size.
struct AnyFormat {
  Dtype type;

  [[nodiscard]] DW_INLINE int64_t bytes() const { return bytes_of(type); }
  [[nodiscard]] DW_INLINE Block load(const char* from) const {
    if (type == Dtype::kFloat32) return Float32::load(from);
    return type == Dtype::kFloat16 ? Float16::load(from) : Bfloat16::load(from);
  }
  DW_INLINE void store(char* to, const Block& block) const {
    if (type == Dtype::kFloat32) {
      Float32::store(to, block);
    } else if (type == Dtype::kFloat16) {
      Float16::store(to, block);
    } else {
      Bfloat16::store(to, block);
    }
  }
};

// How much of a block exists: all of it, or the ragged end of an array.
struct Whole {
  template <class Format>
  DW_INLINE Block load(Format format, const char* array, int64_t index) const {
    return format.load(array + (index * format.bytes()));
  }
  template <class Format>
  DW_INLINE void store(Format format, char* array, int64_t index, const Block& block) const {
    format.store(array + (index * format.bytes()), block);
  }
};

// Lanes past the end read as zero and are not written.
struct Partial {
  int64_t count;

  template <class Format>
  DW_INLINE Block load(Format format, const char* array, int64_t index) const {
    Block padded{Floats(0.0F), Floats(0.0F)};
    std::memcpy(static_cast<void*>(&padded), array + (index * format.bytes()),
                static_cast<size_t>(count * format.bytes()));
    return format.load(reinterpret_cast<const char*>(&padded));
  }
  template <class Format>
  DW_INLINE void store(Format format, char* array, int64_t index, const Block& block) const {
    Block padded{};
    format.store(reinterpret_cast<char*>(&padded), block);
    std::memcpy(array + (index * format.bytes()), &padded,
                static_cast<size_t>(count * format.bytes()));
  }
};

// Calls body(index, Whole or Partial) for each block of an array.
template <class Body>
DW_INLINE void for_each_block(int64_t size, const Body& body) {
  int64_t index = 0;
  for (; index + kBlockSize <= size; index += kBlockSize) body(index, Whole{});
  if (index < size) body(index, Partial{size - index});
}

}  // namespace DW_ISA
}  // namespace dw::cpu
