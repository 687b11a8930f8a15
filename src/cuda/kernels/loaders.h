// The CUDA matmul's loaders, one for each format of weights.
//
// load() starts a thread's loads of kColumns weights. Later, quad() gives four of the first
// kQuads * 4, and advance() drops those. If kIsScaled, scale() must multiply them. All but
// AnyLoader need aligned rows of whole loads.
#pragma once

#include "cuda/kernels/minifloats.h"
#include "math/weights.h"

namespace dw::cuda {

DW_INLINE uint32_t word_of(const uint4& words, int index) {
  const bool is_even = index % 2 == 0;
  return select(index < 2, select(is_even, words.x, words.y), select(is_even, words.z, words.w));
}

// Returns (bits & mask) ^ flips. Given two constants, the compiler would take two instructions.
DW_INLINE uint32_t mask_and_flip(uint32_t bits, uint32_t mask, uint32_t flips) {
#ifdef __CUDA_ARCH__
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(bits) : "r"(mask), "r"(flips));
  return bits;
#else
  return (bits & mask) ^ flips;
#endif
}

template <Dtype kType>
struct FloatLoader {
  static constexpr auto kFormat = static_cast<Format>(kType);
  static constexpr int kColumns = 16 / bytes_of(kType);
  static constexpr int kQuads = kColumns / kQuad;
  static constexpr bool kIsScaled = false;
  static constexpr bool kIsAligned = true;
  using Raw = uint4;

  DW_INLINE static Raw load(const Weights& /*weights*/, WeightRow row, int column) {
    return fetch<Use::kOnce, uint4>(row.codes + (column * bytes_of(kType)), 0);
  }

  DW_INLINE static Quad quad(const Weights& /*weights*/, const Raw& raw, int index) {
    const uint4 words = kType == Dtype::kFloat32
                            ? raw
                            : uint4{word_of(raw, 2 * index), word_of(raw, (2 * index) + 1)};
    Quad values{};
    DW_UNROLL
    for (int i = 0; i < kQuad; ++i) values[i] = FourValues::unpack(words, kType, i);
    return values;
  }
};

template <int kBits>
struct IntegerLoader {
  static constexpr Format kFormat = kBits == 8 ? Format::kInt8 : Format::kInt4;
  static constexpr int kColumns = 128 / kBits;
  static constexpr int kQuads = 8 / kBits;
  static constexpr bool kIsScaled = true;
  static constexpr bool kIsAligned = true;
  struct Raw {
    uint4 codes;
    uint32_t scale;
  };

  DW_INLINE static Raw load(const Weights& weights, WeightRow row, int column) {
    const int64_t group = weights.place_in({}, column).group;
    return {.codes = fetch<Use::kOnce, uint4>(row.codes + (column / (8 / kBits)), 0),
            .scale = OneValue::load<Use::kAgain>(row.scales, weights.scale_type, group)};
  }

  DW_INLINE static float scale(const Weights& weights, const Raw& raw) {
    return OneValue::unpack(raw.scale, weights.scale_type, 0);
  }

  DW_INLINE static void advance(Raw& raw) { raw.codes = {raw.codes.y, raw.codes.z, raw.codes.w}; }

  // A code is masked into the mantissa of a power of two, which is four times as fast as a
  // conversion instruction.
  DW_INLINE static Quad quad(const Weights& /*weights*/, const Raw& raw, int index) {
    constexpr uint32_t kSign = kBits == 8 ? 0x80 : 0;
    constexpr float kOffset = kBits == 8 ? 128 : kInt4Offset;
    Quad values{};
    DW_UNROLL
    for (int i = 0; i < kQuad; ++i) {
      const int bit = ((index * kQuad) + i) * kBits;
      const int shift = bit % 16;
      const auto power = static_cast<float>(1 << (23 - shift));
      const uint32_t sum = mask_and_flip(raw.codes.x >> (bit - shift), ((1U << kBits) - 1) << shift,
                                         Lanes<float>::bits(power) | (kSign << shift));
      values[i] = Lanes<float>::from_bits(sum) - (power + kOffset);
    }
    return values;
  }
};

// The loader for FP8 E4M3. A scale follows each group, so codes are aligned only to 4 bytes.
struct E4m3Loader {
  static constexpr Format kFormat = Format::kMinifloats;
  static constexpr int kColumns = 16;
  static constexpr int kQuads = 1;
  static constexpr bool kIsScaled = true;
  static constexpr bool kIsAligned = true;
  struct Raw {
    Array<uint32_t, kColumns / kQuad> codes;
    float scale;
  };

  DW_INLINE static Raw load(const Weights& weights, WeightRow row, int column) {
    const Place place = weights.place_in(row, column);
    const char* const codes = row.codes + (place.group * weights.code_stride) + place.column;
    Raw raw{};
    DW_UNROLL
    for (int i = 0; i < kColumns / kQuad; ++i)
      raw.codes[i] = fetch<Use::kAgain, uint32_t>(codes, i);
    raw.scale = fetch<Use::kAgain, float>(row.scales + (place.group * weights.scale_stride), 0);
    return raw;
  }

  DW_INLINE static void advance(Raw& raw) {
    raw.codes = {raw.codes[1], raw.codes[2], raw.codes[3]};
  }

  DW_INLINE static float scale(const Weights& weights, const Raw& raw) {
    return raw.scale * weights.minifloat.e4m3_gain();
  }

  DW_INLINE static Quad quad(const Weights& weights, const Raw& raw, int index) {
    return LoadedQuad{.codes = raw.codes[index]}.values(
        {.exponent_bits = 4, .mantissa_bits = 3, .has_zero = weights.minifloat.has_zero});
  }
};

struct MinifloatLoader {
  static constexpr Format kFormat = Format::kMinifloats;
  static constexpr int kColumns = kQuad;
  static constexpr int kQuads = 1;
  static constexpr bool kIsScaled = true;
  static constexpr bool kIsAligned = true;
  using Raw = LoadedQuad;

  DW_INLINE static Raw load(const Weights& weights, WeightRow row, int column) {
    Packed packed = weights.packed();
    packed.codes = row.codes;
    packed.scales = row.scales;
    return LoadedQuad::from(packed, weights.place_in(row, column));
  }

  DW_INLINE static float scale(const Weights& weights, const Raw& raw) {
    return raw.factor(weights.minifloat);
  }

  DW_INLINE static Quad quad(const Weights& weights, const Raw& raw, int /*index*/) {
    return raw.values(weights.minifloat);
  }
};

// The loader for any format, width and alignment. It loads in quad(), one weight at a time.
struct AnyLoader {
  static constexpr int kColumns = kQuad;
  static constexpr int kQuads = 1;
  static constexpr bool kIsScaled = false;
  static constexpr bool kIsAligned = false;
  struct Raw {
    WeightRow row;
    int column;
  };

  DW_INLINE static Raw load(const Weights& /*weights*/, WeightRow row, int column) {
    return {.row = row, .column = column};
  }

  DW_INLINE static Quad quad(const Weights& weights, const Raw& raw, int /*index*/) {
    Quad values{};
    DW_ROLLED
    for (int column = raw.column; column < raw.column + kQuad; ++column) {
      const float last = column < weights.width ? weights.at(raw.row, column) : 0;
      values = {values[1], values[2], values[3], last};  // A variable index would need a stack.
    }
    return values;
  }
};

}  // namespace dw::cuda
