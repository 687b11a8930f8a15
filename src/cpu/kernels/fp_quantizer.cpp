// The FP quantizer's CPU kernels: packing floats as minifloats, and unpacking them.
#include "cpu/kernels/minifloats.h"
#include "cpu/kernels/quantizers.h"

namespace dw::cpu {
namespace {

// Returns the float32 bits of the largest magnitude (absmax). Magnitudes order as their bits do, so
// 16-bit values are compared without widening, twice as many at a time.
template <class Format>
DW_INLINE uint32_t largest_bits(const char* values, int64_t size) {
  using Word = std::conditional_t<Format::bytes() == 2, int16_t, int32_t>;
  using Words = xsimd::batch<Word, DW_XSIMD_ARCH>;
  constexpr Word kMagnitude = std::numeric_limits<Word>::max();
  constexpr auto kStep = static_cast<int64_t>(Words::size);
  Words largest(0);
  int64_t index = 0;
  for (; index + kStep <= size; index += kStep) {
    largest = xsimd::max(largest, read<Words>(values + (index * Format::bytes())) & kMagnitude);
  }
  Word found = 0;
  for (const Word each : __builtin_bit_cast(std::array<Word, Words::size>, largest)) {
    found = greater(found, each);
  }
  for (; index < size; ++index) {
    found = greater<Word>(found, read<Word>(values + (index * Format::bytes())) & kMagnitude);
  }
  if constexpr (Format::bytes() == 4) return static_cast<uint32_t>(found);
  const Dtype type = std::is_same_v<Format, Float16> ? Dtype::kFloat16 : Dtype::kBfloat16;
  return Lanes<float>::bits(widen(static_cast<uint32_t>(found), type));
}

// Quantizes one group, and stores its scale and codes.
template <class Format, int32_t kBits>
DW_INLINE void pack_group(const Packing& job, Minifloat format, Rounding rounding, int64_t group) {
  const int64_t size = job.output.group_size;
  const char* const values = job.input.data + (group * size * Format::bytes());
  const GroupScale scale = format.scale_for(largest_bits<Format>(values, size));
  write(job.output.scale_at(group), scale.scale);

  char* const to = job.output.codes_at({group, 0});
  const uint32_t key = rounding.key_of(group);
  for_each_block(size, [&](int64_t index, auto span) {
    // The next group arrives while this one is encoded.
    prefetch_ahead(Format{}, values, size + index);
    const Block block = span.load(Format{}, values, index);
    const CodeBlock codes = per_vector([&](size_t i) {
      return format.encode(block[i], scale.factor, rounding.offset(key, columns_of(index, i)));
    });
    if constexpr (std::is_same_v<decltype(span), Whole>) {
      PackedCodes<kBits>::store(to + (index / 8 * kBits), codes);
    } else {
      std::array<char, PackedCodes<kBits>::kBytes> padded{};
      PackedCodes<kBits>::store(padded.data(), codes);
      std::memcpy(to + (index / 8 * kBits), padded.data(),
                  static_cast<size_t>(span.count / 8 * kBits));
    }
  });
}

template <class Format>
DW_FLATTEN void pack_range(const Packing job, int64_t first, int64_t last) {
  const Minifloat format = job.output.format;
  // With the usual settings as constants, every shift is by an immediate.
  if (format.is_e4m3() && !job.rounding.is_stochastic) {
    for (int64_t group = first; group < last; ++group) {
      pack_group<Format, 8>(
          job, {.exponent_bits = 4, .mantissa_bits = 3, .has_zero = format.has_zero}, {}, group);
    }
    return;
  }
  with_bits(format.bits(), [&](auto bits) {
    for (int64_t group = first; group < last; ++group) {
      pack_group<Format, bits.value>(job, format, job.rounding, group);
    }
  });
}

}  // namespace

template <>
void pack_groups<kThisIsa>(const Packing& job, int64_t first, int64_t last) {
  with_format<false>(job.input.type,
                     [&](auto format) { pack_range<decltype(format)>(job, first, last); });
}

template <>
void unpack_values<kThisIsa>(const Unpacking& job, int64_t first, int64_t last) {
  while (first < last) {
    const int64_t column = first % job.width;
    const int64_t count = lesser(last - first, job.width - column);
    const int64_t start = job.start_of(first / job.width);
    const Values to = job.output.from(first);
    if (start < 0) {
      for (int64_t i = 0; i < count; ++i) to.set(i, Lanes<float>::from_bits(kNanBits));
    } else {
      with_format<false>(to.type, [&](auto format) {
        constexpr bool kIsBfloat16 = std::is_same_v<decltype(format), Bfloat16>;
        unpack<std::conditional_t<kIsBfloat16, QuickBfloat16, decltype(format)>>(
            job.input, start + column, count, to.data);
      });
    }
    first += count;
  }
}

}  // namespace dw::cpu
