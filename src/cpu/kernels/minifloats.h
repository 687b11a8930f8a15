// SIMD loads, stores and decoding of packed minifloats.
#pragma once

#include "cpu/kernels/formats.h"
#include "math/fp_quantizer.h"

namespace dw::cpu::inline DW_ISA {

using CodeBlock = std::array<Bits, kBlockVectors>;

// Two vectors' worth of codes, as bytes and as 16 bits each.
using BytePairs = int8_t __attribute__((vector_size(kLanes * 2)));
using CodePairs = int16_t __attribute__((vector_size(kLanes * 4)));

// Calls use(tag), where tag.value is the number of bits.
template <class Use>
DW_INLINE void with_bits(int32_t bits, const Use& use) {
  if (bits == 8) return use(std::integral_constant<int32_t, 8>{});
  if (bits == 4) return use(std::integral_constant<int32_t, 4>{});
  if (bits == 6) return use(std::integral_constant<int32_t, 6>{});
  use(std::integral_constant<int32_t, 12>{});
}

// Loads and stores a block of kBits-bit codes, with one code in each 32-bit lane.
template <int32_t kBits>
struct PackedCodes {
  static constexpr int64_t kBytes = kBlockSize * kBits / 8;
  using Quads = std::array<uint64_t, kBlockSize / kQuad>;
  using Unpacked = std::array<Codes, kBlockVectors>;

  DW_INLINE static CodeBlock load(const char* from) {
    if constexpr (kBits == 8) {
      using Unsigned = uint8_t __attribute__((vector_size(kLanes)));
      return per_vector([&](size_t i) {
        const auto bytes = read<Unsigned>(from + (i * kLanes));
        return __builtin_bit_cast(Bits, __builtin_convertvector(bytes, WideCodes));
      });
    } else {
      Quads quads{};
      for (size_t i = 0; i < quads.size(); ++i) {
        if constexpr (kBits == 4) {
          quads[i] = unpack_quad(read<uint16_t>(from + (i * 2)), kBits);
        } else {
          // A whole word from inside the block. Piecing 3 or 6 bytes together would stall.
          const size_t first = i * kBits / 2;
          const auto start = lesser<size_t>(first, kBytes - 8);
          quads[i] = unpack_quad(read<uint64_t>(from + start) >> (8 * (first - start)), kBits);
        }
      }
      const auto codes = __builtin_bit_cast(Unpacked, quads);
      return per_vector([&](size_t i) { return extend(codes[i]); });
    }
  }

  DW_INLINE static void store(char* to, const CodeBlock& block) {
    if constexpr (kBits == 8) {
      write(to, low_bytes(block));
    } else {
      const Unpacked codes{truncate(block[0]), truncate(block[1]), truncate(block[2]),
                           truncate(block[3])};
      const auto quads = __builtin_bit_cast(Quads, codes);
      for (size_t i = 0; i < quads.size(); ++i) {
        const uint64_t packed = pack_quad(quads[i], kBits);
        std::memcpy(to + (i * kBits / 2), &packed, kBits / 2);
      }
    }
  }
};

// The decoder for any format of kBits bits.
template <int32_t kBits>
struct AnyMinifloat {
  static constexpr int32_t kCodeBits = kBits;
  Minifloat format;

  [[nodiscard]] DW_INLINE static float gain() { return 1; }
  [[nodiscard]] DW_INLINE Block load(const char* from) const {
    const CodeBlock codes = PackedCodes<kBits>::load(from);
    return per_vector([&](size_t i) { return format.decode<Floats>(codes[i]); });
  }
};

// The fast decoder for FP8 E4M3, through the processor's float16 conversion.
template <bool kHasZero>
struct E4m3 {
  static constexpr int32_t kCodeBits = 8;
  static constexpr Minifloat kFormat{.exponent_bits = 4, .mantissa_bits = 3, .has_zero = kHasZero};

  [[nodiscard]] DW_INLINE static float gain() { return kFormat.e4m3_gain(); }
  [[nodiscard]] DW_INLINE static Block load(const char* from) {
    const auto halves_at = [&](int64_t offset) {
      const auto codes = __builtin_convertvector(read<BytePairs>(from + offset), CodePairs);
      return __builtin_bit_cast(std::array<Codes, 2>,
                                kFormat.e4m3_as_float16(__builtin_bit_cast(Bits, codes)));
    };
    const std::array halves{halves_at(0), halves_at(2 * kLanes)};
    return per_vector([&](size_t i) { return Float16Coding::widen(halves[i / 2][i % 2]); });
  }
};

// Calls use(decoder) with the format's decoder. Its load() gives values that gain() must multiply.
template <class Use>
DW_INLINE void with_decoder(const Minifloat& format, const Use& use) {
#if defined(__AVX2__) || defined(__aarch64__)
  if (format.is_e4m3()) return format.has_zero ? use(E4m3<true>{}) : use(E4m3<false>{});
#endif
  with_bits(format.bits(), [&](auto bits) { use(AnyMinifloat<bits.value>{format}); });
}

// Decodes `count` codes, and calls body(index, block, Whole or Partial) for each block.
template <class Decoder, class Body>
DW_INLINE void for_each_decoded(const Decoder& decoder, const char* codes, int64_t count,
                                const Body& body) {
  constexpr int64_t kBytes = PackedCodes<Decoder::kCodeBits>::kBytes;
  int64_t index = 0;
  for (; index + kBlockSize <= count; index += kBlockSize, codes += kBytes) {
    prefetch_ahead(Int8{}, codes, 0);
    body(index, decoder.load(codes), Whole{});
  }
  if (index == count) return;
  std::array<char, kBytes> padded{};
  std::memcpy(padded.data(), codes, static_cast<size_t>((count - index) * Decoder::kCodeBits / 8));
  body(index, decoder.load(padded.data()), Partial{count - index});
}

// Splits `count` values at group boundaries.
// Calls body(offset, codes, count, scale) for each part.
template <class Body>
DW_INLINE void for_each_share(const Packed& packed, int64_t first, int64_t count,
                              const Body& body) {
  Place place = packed.place_of(first);
  for (int64_t offset = 0; offset < count; place = {place.group + 1, 0}) {
    const auto share = lesser<int64_t>(count - offset, packed.group_size - place.column);
    body(offset, packed.codes_at(place), share, read<float>(packed.scale_at(place.group)));
    offset += share;
  }
}

// Dequantizes `count` values, from `first` on, into `to`. Both numbers are multiples of four.
template <class Format>
DW_FLATTEN void unpack(const Packed packed, int64_t first, int64_t count, char* to) {
  with_decoder(packed.format, [&](const auto decoder) {
    const auto unpack_share = [&](int64_t offset, const char* codes, int64_t share, float scale) {
      // A NaN with low bits set could round to a number.
      const bool is_nan = magnitude_bits(scale) > kInfinityBits;
      const Floats factor(is_nan ? Lanes<float>::from_bits(kNanBits) : scale * decoder.gain());
      for_each_decoded(decoder, codes, share, [&](int64_t index, const Block& block, auto span) {
        span.store(Format{}, to, offset + index,
                   per_vector([&](size_t i) { return block[i] * factor; }));
      });
    };
    for_each_share(packed, first, count, unpack_share);
  });
}

}  // namespace dw::cpu::inline DW_ISA
