// What the integer matmul kernels share: the input's encodings, and loads of codes and scales.
//
// Products are added up as integers over a block of columns, which has one scale on either side.
#pragma once

#include <numeric>

#include "core/sizes.h"
#include "cpu/kernels/dots.h"
#include "cpu/kernels/integer_products.h"
#include "cpu/kernels/sums.h"

namespace dw::cpu::inline DW_ISA {

// int4 weights. Their input is rounded to 8 bits, in blocks of kGroupUnit.
struct Nibbles {
  static constexpr int64_t kColumns = 2 * kVectorBytes;  // of a vector of codes
  static constexpr int64_t kBlockLanes = kGroupUnit / 8;

  // The input for one vector of codes. A block's lanes all hold its scale.
  struct Input {
    std::array<int32_t, kLanes> evens;  // bytes, for the low halves of the codes
    std::array<int32_t, kLanes> odds;
    std::array<float, kLanes> scales;
    std::array<int32_t, kLanes> starts;  // what undoes kInt4Offset, in a block's first lane
  };

  // Loads the scales of a vector's blocks, each into all of its lanes. It reads four.
  DW_INLINE static Floats spread(const float* scales) {
#if defined(__AVX512BW__)
    return _mm512_permutexvar_ps(columns_of(0, 0) >> 2,
                                 _mm512_castps128_ps512(_mm_loadu_ps(scales)));
#elif defined(__AVX2__)
    return _mm256_blend_ps(Floats(scales[0]), Floats(scales[1]), 0xf0);
#else
    return {scales[0]};
#endif
  }

  DW_INLINE static Ints evens(Ints codes) { return codes & Ints(0x0f0f0f0f); }
  DW_INLINE static Ints odds(Ints codes) { return evens(codes >> 4); }
};

// int8 weights. Their input is rounded to 16 bits, with one scale for the row.
struct Octets {
  static constexpr int64_t kColumns = 2 * kLanes;  // of a vector of widened codes
  static constexpr int64_t kValuesAt = 64;         // in an encoded row, which starts with its scale
  static constexpr int64_t kMostVectors = 256;     // before a lane's sum could overflow

  // For panels, which read each four values of the input as the even ones and then the odd ones
  DW_INLINE static Ints evens(Ints codes) { return as_ints((as_shorts(codes) << 8) >> 8); }
  DW_INLINE static Ints odds(Ints codes) { return as_ints(as_shorts(codes) >> 8); }

  // Loads up to `count` codes as 16-bit values.
  DW_INLINE static Ints load(const char* from, int64_t count = kColumns) {
    using Narrow = int8_t __attribute__((vector_size(kColumns)));
    using Wide = int16_t __attribute__((vector_size(kVectorBytes)));
    return __builtin_bit_cast(Ints, __builtin_convertvector(read_first<Narrow>(from, count), Wide));
  }
};

// How a row of weights is cut into blocks. Only a whole row of int8 may end with a short one.
struct Blocks {
  int64_t columns;
  int64_t per_group;
  int64_t per_row;
  int64_t readable;  // the scales up to the end of the piece

  DW_INLINE Blocks(const Piece& piece, int64_t most)
      : columns(piece.weights.groups_per_row == 1
                    ? most
                    : std::gcd(int64_t{piece.weights.group_size}, most)),
        per_group(divide_up(piece.weights.group_size, columns)),
        per_row(per_group * piece.weights.groups_per_row),
        readable((piece.first + piece.count) * piece.weights.groups_per_row) {}

  // Writes the scales of `count` blocks as floats, and up to a vector of anything after them.
  // Blocks are numbered through the whole matrix.
  DW_INLINE void load_scales(const Weights& weights, int64_t first, int64_t count,
                             float* to) const {
    const Values scales{weights.scales, weights.scale_type};
    if (per_group == 1) {
      with_format<false>(scales.type, [&](auto format) DW_INLINED {
        int64_t i = 0;
        for (; i < count && first + i + kLanes <= readable; i += kLanes) {
          format.load_vector(scales.data + ((first + i) * format.bytes())).store_unaligned(to + i);
        }
        if (i >= count) return;
        const auto last =
            read_first<Ints>(scales.from(first + i).data, (count - i) * format.bytes());
        format.load_vector(reinterpret_cast<const char*>(&last)).store_unaligned(to + i);
      });
      return;
    }
    int64_t group = first / per_group;
    for (int64_t i = 0; i < count; ++group) {
      const int64_t end = lesser(count, ((group + 1) * per_group) - first);
      const Floats scale(scales.at(group));
      for (; i < end; i += kLanes) scale.store_unaligned(to + i);
      i = end;
    }
  }
};

template <class T>
DW_INLINE auto as_vector(const std::array<T, kLanes>& lanes) {
  return xsimd::batch<T, DW_XSIMD_ARCH>::load_unaligned(lanes.data());
}

}  // namespace dw::cpu::inline DW_ISA
