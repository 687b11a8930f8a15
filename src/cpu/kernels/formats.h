// SIMD loads and stores: conversions between memory, at any alignment, and vectors of floats.
//
// A format has bytes(), load() and store(), and moves a Block at a time.
#pragma once

#include <array>
#include <cstring>
#include <utility>

#include "core/dtype.h"
#include "cpu/kernels/vector.h"
#include "math/values.h"

namespace dw::cpu::inline DW_ISA {

// A block is four vectors. With AVX2 a block of 16-bit values is one cache line, which is then read
// or written in one go. Arrays a power of two apart evict each other from AMD's L1 cache, so coming
// back to a line costs a miss.
constexpr size_t kBlockVectors = 4;
constexpr int64_t kBlockSize = kBlockVectors * kLanes;

using Block = std::array<Floats, kBlockVectors>;

// Returns {make(0), ..., make(3)}, unrolled so that it can live in registers.
template <class Make>
DW_INLINE auto per_vector(const Make& make) {
  static_assert(kBlockVectors == 4);
  return std::array{make(size_t{0}), make(size_t{1}), make(size_t{2}), make(size_t{3})};
}

// Returns an array of copies. Unlike fill(), it lets the compiler keep them in registers.
template <size_t kSize, class T>
DW_INLINE std::array<T, kSize> filled(const T& value) {
  return [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    return std::array<T, kSize>{(static_cast<void>(kIndex), value)...};
  }(std::make_index_sequence<kSize>{});
}

using Bytes = int8_t __attribute__((vector_size(kLanes)));
using Codes = uint16_t __attribute__((vector_size(kLanes * 2)));
using WideCodes = uint32_t __attribute__((vector_size(kLanes * 4)));

DW_INLINE Bits extend(Codes codes) {
  return __builtin_bit_cast(Bits, __builtin_convertvector(codes, WideCodes));
}

DW_INLINE Codes truncate(Bits bits) {
  return __builtin_convertvector(__builtin_bit_cast(WideCodes, bits), Codes);
}

// Packs a block's lanes into one byte each. All must be under 256.
DW_INLINE auto low_bytes(const std::array<Bits, kBlockVectors>& lanes) {
#if defined(__AVX2__) && !defined(__AVX512BW__)
  const __m256i mixed = _mm256_packus_epi16(_mm256_packus_epi32(lanes[0], lanes[1]),
                                            _mm256_packus_epi32(lanes[2], lanes[3]));
  return _mm256_permutevar8x32_epi32(mixed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
#else
  return per_vector([&](size_t i) {
    return __builtin_convertvector(__builtin_bit_cast(WideCodes, lanes[i]), Bytes);
  });
#endif
}

// Returns the column of each lane, in one vector of the block that starts at `first`.
DW_INLINE Bits columns_of(int64_t first, size_t vector) {
  constexpr std::array<uint32_t, 16> kCounts{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const int64_t start = first + (static_cast<int64_t>(vector) * kLanes);
  return Bits::load_unaligned(kCounts.data()) + Bits(static_cast<uint32_t>(start));
}

// A format that converts each vector on its own.
template <class Coding, class Stored>
struct Plain {
  DW_INLINE static constexpr int64_t bytes() { return sizeof(Stored) / kLanes; }
  DW_INLINE static Floats load_vector(const char* from) {
    return Coding::widen(read<Stored>(from));
  }
  DW_INLINE static void store_vector(char* to, Floats values) { write(to, Coding::narrow(values)); }
  DW_INLINE static Block load(const char* from) {
    return per_vector([&](size_t i) { return load_vector(from + (i * sizeof(Stored))); });
  }
  DW_INLINE static void store(char* to, const Block& block) {
    for (size_t i = 0; i < kBlockVectors; ++i) store_vector(to + (i * sizeof(Stored)), block[i]);
  }
};

struct Float32Coding {
  DW_INLINE static Floats widen(Floats values) { return values; }
  DW_INLINE static Floats narrow(Floats values) { return values; }
};

struct Bfloat16Coding {
  DW_INLINE static Floats widen(Codes codes) { return widen_bfloat16<Floats>(extend(codes)); }
  // Rounds as narrow_bfloat16() does, but with the processor's own test for NaN.
  DW_INLINE static Codes narrow(Floats values) {
    const Floats quiet = Lanes<Floats>::from_bits(Bits(0x7fc00000U));
    return truncate(round_bfloat16(xsimd::select(xsimd::isnan(values), quiet, values)));
  }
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

// The conversion from int8. It has no narrow(), since int8 arrays are only read.
struct Int8Coding {
  DW_INLINE static Floats widen(Bytes bytes) {
    using Wide = float __attribute__((vector_size(kLanes * 4)));
    return __builtin_bit_cast(Floats, __builtin_convertvector(bytes, Wide));
  }
};

using Float32 = Plain<Float32Coding, Floats>;
using Float16 = Plain<Float16Coding, Codes>;
using Bfloat16 = Plain<Bfloat16Coding, Codes>;
using Int8 = Plain<Int8Coding, Bytes>;

// Returns use(format) for the format of `type`. Unless kOrInt8, it must be a floating-point type.
template <bool kOrInt8, class Use>
DW_INLINE auto with_format(Dtype type, const Use& use) {
  if (type == Dtype::kFloat32) return use(Float32{});
  if constexpr (kOrInt8) {
    if (type == Dtype::kInt8) return use(Int8{});
  }
  return type == Dtype::kFloat16 ? use(Float16{}) : use(Bfloat16{});
}

// A bfloat16 format without shuffles: even values go to one vector and odd ones to the next.
// It is only for element-wise work whose operands all have this format. Every NaN then comes from a
// bfloat16 or is the processor's own, so rounding cannot carry it into another value.
struct InterleavedBfloat16 {
  using L = Lanes<Floats>;

  DW_INLINE static constexpr int64_t bytes() { return 2; }
  DW_INLINE static Block load(const char* from) {
    return per_vector([&](size_t i) {
      const auto pairs = read<Bits>(from + (i / 2 * sizeof(Bits)));
      return L::from_bits(i % 2 == 0 ? pairs << 16 : pairs & Bits(0xffff0000U));
    });
  }
  DW_INLINE static void store(char* to, const Block& block) {
    for (size_t i = 0; i < kBlockVectors; i += 2) {
      // Round half up, then clear the last bit of the ties, whose low half is now zero.
      const Bits even = L::bits(block[i]) + Bits(0x8000U);
      const Bits odd = L::bits(block[i + 1]) + Bits(0x8000U);
      const auto high = xsimd::bitwise_cast<uint16_t>((even >> 16) | (odd & Bits(0xffff0000U)));
      const auto low = xsimd::bitwise_cast<uint16_t>((even & Bits(0xffffU)) | (odd << 16));
      write(to + (i / 2 * sizeof(Bits)), high & xsimd::sadd(low, decltype(low)(0xfffeU)));
    }
  }
};

// A bfloat16 format whose store() skips the test for NaN. It is only for values whose NaNs have no
// low bits, such as those computed from bfloat16 alone.
struct QuickBfloat16 {
  DW_INLINE static constexpr int64_t bytes() { return 2; }
  DW_INLINE static Block load(const char* from) { return Bfloat16::load(from); }
  DW_INLINE static void store(char* to, const Block& block) {
    const auto codes = per_vector([&](size_t i) { return round_bfloat16(block[i]); });
    for (size_t i = 0; i < kBlockVectors; i += 2) {
#if defined(__AVX512BW__)
      const __m512i pair = _mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7),
                                                    _mm512_packus_epi32(codes[i], codes[i + 1]));
#elif defined(__AVX2__)
      const __m256i pair =
          _mm256_permute4x64_epi64(_mm256_packus_epi32(codes[i], codes[i + 1]), 0xd8);
#else
      const std::array pair{truncate(codes[i]), truncate(codes[i + 1])};
#endif
      write(to + (i * sizeof(Codes)), pair);
    }
  }
};

// A format whose type is chosen at run time. It serves the rare mixes of types, for which templates
// would multiply the code's size.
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

enum Level : uint8_t { kIntoL2 = 2, kIntoL1 = 3 };

// Prefetches the cache line at array + bytes. That may be past the end: a prefetch never faults.
template <Level kLevel>
DW_INLINE void prefetch(const char* array, int64_t bytes) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(array) + static_cast<uintptr_t>(bytes);
  // NOLINTNEXTLINE(performance-no-int-to-ptr): pointer arithmetic may not leave the array.
  __builtin_prefetch(reinterpret_cast<const void*>(address), /*write=*/0, kLevel);
}

// Prefetches into L2 the block that lies kDistance bytes after `index`.
template <int64_t kDistance = 1024, class Format>
DW_INLINE void prefetch_ahead(Format format, const char* array, int64_t index) {
  constexpr int64_t kLine = 64;
  for (int64_t line = 0; line < kBlockSize * format.bytes(); line += kLine) {
    prefetch<kIntoL2>(array, (index * format.bytes()) + kDistance + line);
  }
}

DW_INLINE Block zero_block() {
  return per_vector([](size_t) { return Floats(0.0F); });
}

// The extent of a full block. Whole and Partial say how much of a block exists.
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

// The extent of an array's last, incomplete block.
// Lanes past the end read as zero and are not written.
struct Partial {
  int64_t count;

  template <class Format>
  DW_INLINE Block load(Format format, const char* array, int64_t index) const {
    Block padded = zero_block();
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

}  // namespace dw::cpu::inline DW_ISA
