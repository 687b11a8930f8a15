// How the CPU optimizer kernels round what they store, and write a parameter and its copy.
#pragma once

#include <type_traits>

#include "cpu/kernels/formats.h"
#include "math/update.h"

namespace dw::cpu::inline DW_ISA {

// InterleavedBfloat16 for stochastic rounding: store() cuts off the low bits.
struct TruncatedBfloat16 : InterleavedBfloat16 {
  DW_INLINE static void store(char* to, const Block& block) {
    for (size_t i = 0; i < kBlockVectors; i += 2) {
      write(to + (i / 2 * sizeof(Bits)),
            (L::bits(block[i]) >> 16) | (L::bits(block[i + 1]) & Bits(0xffff0000U)));
    }
  }
};

using Noise = std::array<Fractions<Bits>, kBlockVectors>;

// Returns the random bits of the block at `index`, in the order in which Format loads its values.
template <class Format>
DW_INLINE Noise noise_at(const Operands& at, int64_t index) {
  return per_vector([&](size_t i) {
    if constexpr (std::is_same_v<Format, TruncatedBfloat16>) {
      const auto first = index + static_cast<int64_t>((i / 2 * 2 * kLanes) + (i % 2));
      return at.fractions_at((columns_of(0, 0) << 1) + Bits(static_cast<uint32_t>(first)));
    } else {
      return at.fractions_at(columns_of(index, i));
    }
  });
}

// Returns the values that `format` must store to round them stochastically, if it is bfloat16.
template <class Format>
DW_INLINE Block at_random(Format format, const Block& block, const auto& fraction) {
  using L = Lanes<Floats>;
  if constexpr (std::is_same_v<Format, TruncatedBfloat16>) {
    return per_vector([&](size_t i) { return L::from_bits(L::bits(block[i]) + fraction(i)); });
  } else if constexpr (std::is_same_v<Format, Float32>) {
    return block;
  } else {
    if constexpr (std::is_same_v<Format, AnyFormat>) {
      if (format.type != Dtype::kBfloat16) return block;
    }
    return per_vector([&](size_t i) { return truncate_to_bfloat16(block[i], fraction(i)); });
  }
}

// Stores a block of the parameter, and of its copy if that gets the same value. finish_copy() must
// follow.
template <class Format>
DW_INLINE void store_params(const Operands& at, Format format, int64_t index, auto extent,
                            const Block& params) {
  if (!at.is_copy_only) extent.store(format, at.param, index, params);
  if (at.copy == nullptr) return;
  constexpr bool kMayBeExact = std::is_same_v<Format, Float32> || std::is_same_v<Format, AnyFormat>;
  const AnyFormat copy{at.copy_type};
  prefetch_ahead(copy, at.copy, index);
  if (kMayBeExact && at.param_type == Dtype::kFloat32) {
    extent.store(copy, at.copy, index, params);
  } else if (at.copy_type == at.param_type) {
    extent.store(format, at.copy, index, params);
  }
}

// Converts a 16-bit parameter, as it was stored, into a copy of another type.
DW_INLINE void finish_copy(const Operands at) {
  if (at.copy == nullptr || at.param_type == Dtype::kFloat32 || at.param_type == at.copy_type)
    return;
  for_each_block(at.size, [&](int64_t index, auto extent) {
    const Block params = extent.load(AnyFormat{at.param_type}, at.param, index);
    extent.store(AnyFormat{at.copy_type}, at.copy, index, params);
  });
}

}  // namespace dw::cpu::inline DW_ISA
