// The CPU matmul's loader for int8 and int4 weights: it rounds the input, and picks a kernel.
#include "cpu/kernels/integer_dots.h"
#include "cpu/kernels/integer_panels.h"

namespace dw::cpu::inline DW_ISA {
namespace {

// Returns the scale that maps the largest magnitude to `top`. If that is not finite the scale is
// NaN, and so is every output of the row.
DW_INLINE GroupScale scale_for(Bits magnitudes, float top) {
  const int32_t bits = xsimd::reduce_max(Lanes<Floats>::as_signed(magnitudes));
  if (bits >= int32_t{kInfinityBits})
    return {.factor = 0, .scale = Lanes<float>::from_bits(kNanBits)};
  const float largest = greater(Lanes<float>::from_bits(static_cast<uint32_t>(bits)), 0x1p-100F);
  return {.factor = top / largest, .scale = largest / top};
}

// Loads a vector of a row, with zeros past its end.
DW_INLINE Floats floats_at(const float* values, int64_t column, int64_t width) {
  if (column >= width) return {0.0F};
  return read_first<Floats>(reinterpret_cast<const char*>(values + column), (width - column) * 4);
}

DW_INLINE Bits rounded(Floats values, GroupScale scale) {
  return xsimd::bitwise_cast<uint32_t>(xsimd::nearbyint_as_int(values * Floats(scale.factor)));
}

DW_FLATTEN void encode_to_8_bits(const float* values, int64_t width, char* to) {
  constexpr size_t kVectors = kGroupUnit / kLanes;
  using Half = int8_t __attribute__((vector_size(kGroupUnit / 2)));
  const int64_t padded = divide_up(width, Nibbles::kColumns) * Nibbles::kColumns;
  for (int64_t column = 0; column < padded; column += kGroupUnit) {
    std::array<Floats, kVectors> block{};
    Bits largest(0);
    for (size_t i = 0; i < kVectors; ++i) {
      block[i] = floats_at(values, column + (static_cast<int64_t>(i) * kLanes), width);
      largest = Lanes<Floats>::most(largest, magnitude_bits(block[i]));
    }
    const GroupScale scale = scale_for(largest, 127);
    std::array<Bytes, kVectors> codes{};
    Bits sums(0);
    for (size_t i = 0; i < kVectors; ++i) {
      const Bits lanes = rounded(block[i], scale);
      codes[i] = __builtin_convertvector(__builtin_bit_cast(WideCodes, lanes), Bytes);
      sums += lanes;
    }
    const auto [low, high] = __builtin_bit_cast(std::array<Half, 2>, codes);
    auto& input = reinterpret_cast<Nibbles::Input*>(to)[column / Nibbles::kColumns];
    const auto put = [&](auto& lanes, const auto& four) {
      write(reinterpret_cast<char*>(lanes.data() + (column % Nibbles::kColumns / 8)), four);
    };
    [&]<size_t... kIndex>(Half a, Half b, std::index_sequence<kIndex...>) {
      put(input.evens, __builtin_shufflevector(a, b, (2 * kIndex)...));
      put(input.odds, __builtin_shufflevector(a, b, ((2 * kIndex) + 1)...));
    }(low, high, std::make_index_sequence<kGroupUnit / 2>{});
    put(input.scales, std::array{scale.scale, scale.scale, scale.scale, scale.scale});
    put(input.starts, std::array{(0U - kInt4Offset) * xsimd::reduce_add(sums), 0U, 0U, 0U});
  }
}

DW_FLATTEN void encode_to_16_bits(const float* values, int64_t width, bool is_for_panels,
                                  char* to) {
  Bits largest(0);
  for (int64_t column = 0; column < width; column += kLanes) {
    largest = Lanes<Floats>::most(largest, magnitude_bits(floats_at(values, column, width)));
  }
  const GroupScale scale = scale_for(largest, 32767);
  write(to, scale.scale);
  const int64_t padded = divide_up(width, Octets::kColumns) * Octets::kColumns;
  for (int64_t column = 0; column < padded; column += kLanes) {
    const Codes codes = truncate(rounded(floats_at(values, column, width), scale));
    const Codes swapped = [&]<size_t... kLane>(std::index_sequence<kLane...>) {
      return __builtin_shufflevector(codes, codes,
                                     ((kLane / 4 * 4) + (kLane % 2 * 2) + (kLane / 2 % 2))...);
    }(std::make_index_sequence<kLanes>{});
    write(to + Octets::kValuesAt + (2 * column), is_for_panels ? swapped : codes);
  }
}

template <class Format, bool kHasDots>
void find_sums(const Piece& piece, const InputRows& rows) {
  if (rows.method == Method::kIntegerDots) {
    integer_dots<Format, kHasDots>(piece, rows);
  } else {
    integer_panels<Format, kHasDots>(piece, rows);
  }
}

template <class Format>
void find_sums(const Piece& piece, const InputRows& rows) {
  (rows.has_dot_products ? find_sums<Format, kThisIsa != Isa::kSse2>
                         : find_sums<Format, false>)(piece, rows);
}

}  // namespace

void encode_for_integers(const Weights& weights, Method method, const float* values, char* to) {
  if (weights.format == Format::kInt4) {
    encode_to_8_bits(values, weights.width, to);
  } else {
    encode_to_16_bits(values, weights.width, has_panels(method), to);
  }
}

void integer_sums(const Piece& piece, const InputRows& rows) {
  (piece.weights.format == Format::kInt4 ? find_sums<Nibbles> : find_sums<Octets>)(piece, rows);
}

}  // namespace dw::cpu::inline DW_ISA
