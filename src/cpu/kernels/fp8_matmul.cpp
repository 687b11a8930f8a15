// The CPU matmul's fast loaders for FP8 weights. Decoding is most of their work, so it leaves the
// weights in whatever order is cheapest, and the input is permuted to match.
#include <cmath>
#include <numeric>

#include "cpu/kernels/dots.h"
#include "cpu/kernels/panels.h"
#include "cpu/kernels/sums.h"

namespace dw::cpu::inline DW_ISA {
namespace {

static_assert(kFp8Unit % kBlockSize == 0);

// An encoded row starts with the power of two that its sums are to be multiplied by.
constexpr int64_t kValuesAt = 64;

// Decodes E4M3 by shifts and masks alone. Each byte of a lane goes to a vector of its own, with its
// exponent left in the low bits of the float's. So the weights are too small, and the input larger.
template <bool kHasZero>
struct ShiftDecoder {
  static constexpr bool kInPairs = false;
  static constexpr size_t kMostInputs = kHasManyRegisters ? 4 : 2;

  [[nodiscard]] DW_INLINE static Block decode(const char* codes) {
    using Halves = xsimd::batch<int16_t, DW_XSIMD_ARCH>;
    const auto of_high_bytes = [](Halves halves) {
      const Bits pair = xsimd::bitwise_cast<uint32_t>(halves >> 4) & Bits(0x87f087f0U);
      return kHasZero ? pair : pair + Bits(0x00800080U);
    };
    const auto halves = read<Halves>(codes);
    const std::array pairs{of_high_bytes(halves << 8), of_high_bytes(halves)};
    return per_vector([&](size_t i) {
      return Lanes<Floats>::from_bits(i < 2 ? pairs[i] << 16 : pairs[i - 2] & Bits(0xffff0000U));
    });
  }
};

void encode_for_shifts(const Weights& weights, const float* values, char* to) {
  uint32_t largest = 0;
  for (int64_t i = 0; i < weights.width; ++i) largest = greater(largest, magnitude_bits(values[i]));
  // The largest input comes to about 2^100, which puts the sums in the middle of a float's range.
  const int exponent = 100 + 127 - static_cast<int>(largest >> 23);
  const double factor = std::ldexp(1.0, exponent);
  write(to, std::ldexp(1.0, (weights.minifloat.has_zero ? 120 : 119) - exponent));
  auto* const encoded = reinterpret_cast<float*>(to + kValuesAt);
  for (int64_t block = 0; block < weights.width; block += kBlockSize) {
    for (int64_t i = 0; i < kBlockSize; ++i) {
      encoded[block + (i % 4 * kLanes) + (i / 4)] = static_cast<float>(values[block + i] * factor);
    }
  }
}

#ifdef __AVX512BW__
// Decodes any 8-bit format to pairs of bfloat16 values, by looking up each of their two bytes.
class TableDecoder {
 public:
  static constexpr bool kInPairs = true;
  static constexpr size_t kMostInputs = 4;

  DW_INLINE explicit TableDecoder(const Minifloat& format) {
    for (size_t half = 0; half < 2; ++half) {
      const auto values = per_vector([&](size_t i) {
        return Lanes<Floats>::bits(
            format.decode<Floats>(columns_of(static_cast<int64_t>(half) * kBlockSize, i)));
      });
      const auto bytes = [&](int shift) {
        return __builtin_bit_cast(
            Bits,
            low_bytes(per_vector([&](size_t i) { return (values[i] >> shift) & Bits(0xff); })));
      };
      low_[half] = bytes(16);
      high_[half] = bytes(24);
    }
  }

  [[nodiscard]] DW_INLINE std::array<Floats, 2> decode(const char* from) const {
    const auto codes = read<Bits>(from);
    const Bits low = look_up(low_, codes);
    const Bits high = look_up(high_, codes) | (codes & Bits(0x80808080U));
    return {Lanes<Floats>::from_bits(_mm512_unpacklo_epi8(low, high)),
            Lanes<Floats>::from_bits(_mm512_unpackhi_epi8(low, high))};
  }

 private:
  using Table = std::array<Bits, 2>;

  DW_INLINE static Bits look_up(const Table& table, Bits codes) {
    // An intrinsic would need the whole file compiled for a newer processor.
    __asm__("vpermi2b %2, %1, %0" : "+v"(codes.data) : "v"(table[0].data), "v"(table[1].data));
    return codes;
  }

  Table low_{};
  Table high_{};
};
#endif

void encode_for_tables(const Weights& weights, const float* values, char* to) {
  write(to, 1.0);
  auto* const encoded = reinterpret_cast<uint16_t*>(to + kValuesAt);
  for (int64_t first = 0; first < weights.width; first += 8) {
    const int64_t eighth = first % kFp8Unit / 8;
    uint16_t* const place =
        encoded + (first / kFp8Unit * kFp8Unit) + (eighth % 2 * 32) + (eighth / 2 * 8);
    for (int64_t i = 0; i < 8; ++i)
      place[i] = static_cast<uint16_t>(narrow_bfloat16(values[first + i]));
  }
}

// Adds up the dot products of four outputs with kInputs rows, a block of columns at a time. In a
// block, no output changes its scale.
template <size_t kInputs, class Decoder>
DW_INLINE void add_up(const Decoder& decoder, const Packed& packed, int64_t width, int64_t block,
                      std::array<Place, kBlockVectors> places, const InputRows& rows, int64_t first,
                      std::array<Block, kInputs>& totals) {
  for (int64_t start = 0; start < width; start += block) {
    const auto codes = per_vector([&](size_t i) {
      return packed.codes + (places[i].group * packed.code_stride) + places[i].column;
    });
    auto sums = filled<kInputs>(zero_block());
    for (int64_t column = 0; column < block; column += kBlockSize) {
      DW_UNROLL
      for (size_t output = 0; output < kBlockVectors; ++output) {
        prefetch<kIntoL2>(codes[output], column + kStreamAhead);
        const auto weights = decoder.decode(codes[output] + column);
        DW_UNROLL
        for (size_t i = 0; i < kInputs * weights.size(); ++i) {
          const auto row = static_cast<int64_t>(i % kInputs);
          const char* const x =
              rows.row(first + row) + kValuesAt + ((start + column) * (Decoder::kInPairs ? 2 : 4));
          Floats& sum = sums[i % kInputs][output];
          sum = add_products<Decoder::kInPairs>(
              weights[i / kInputs], read<Floats>(x + (i / kInputs * sizeof(Floats))), sum);
        }
      }
    }
    DW_UNROLL
    for (size_t output = 0; output < kBlockVectors; ++output) {
      const Floats scale(read<float>(packed.scale_at(places[output].group)));
      DW_UNROLL
      for (size_t i = 0; i < kInputs; ++i) {
        totals[i][output] = xsimd::fma(sums[i][output], scale, totals[i][output]);
      }
      places[output] = packed.after(places[output], {0, static_cast<int32_t>(block)});
    }
  }
}

template <class Decoder>
DW_FLATTEN void find_sums(const Decoder decoder, const Piece& piece, const InputRows rows) {
  const Packed packed = piece.weights.packed();
  const int64_t width = piece.weights.width;
  const int64_t block = std::gcd(width, int64_t{packed.group_size});
  const Streams streams(piece.count);
  const Place row_step = packed.place_of(width);
  auto places = per_vector(
      [&](size_t i) { return packed.place_of((piece.first + streams.starts[i]) * width); });
  for (int64_t step = 0; step < streams.steps; ++step) {
    for_each_tile<Decoder::kMostInputs>(rows.count, [&]<size_t kInputs>(int64_t first) DW_INLINED {
      auto totals = filled<kInputs>(zero_block());
      add_up(decoder, packed, width, block, places, rows, first, totals);
      for (size_t i = 0; i < kInputs; ++i) {
        const int64_t row = first + static_cast<int64_t>(i);
        const auto sums = lane_sums(totals[i]);
        const auto gain = read<double>(rows.row(row));
        streams.store(per_vector([&](size_t own) { return static_cast<float>(sums[own] * gain); }),
                      piece.sums + (row * piece.stride) + step);
      }
    });
    places = per_vector([&](size_t i) { return packed.after(places[i], row_step); });
  }
}

}  // namespace

void encode_for_fp8(const Weights& weights, Method method, const float* values, char* to) {
  (method == Method::kE4m3Dots ? encode_for_shifts : encode_for_tables)(weights, values, to);
}

void fp8_sums(const Piece& piece, const InputRows& rows) {
#ifdef __AVX512BW__
  if (rows.method == Method::kFp8DotsOfPairs) {
    find_sums(TableDecoder(piece.weights.minifloat), piece, rows);
    return;
  }
#endif
  if (piece.weights.minifloat.has_zero) {
    find_sums(ShiftDecoder<true>{}, piece, rows);
  } else {
    find_sums(ShiftDecoder<false>{}, piece, rows);
  }
}

}  // namespace dw::cpu::inline DW_ISA
