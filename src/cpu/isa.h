// Run-time dispatch among the instruction sets (ISAs) that the files in kernels/ are compiled for.
#pragma once

#include <cstdint>
#include <type_traits>

#include "deepwheel.h"

namespace dw::cpu {

enum class Isa : std::uint8_t {
  kSse2 = DW_ISA_SSE2,
  kAvx2 = DW_ISA_AVX2,
  kAvx512 = DW_ISA_AVX512,
  kNeon = DW_ISA_NEON,
};

// Returns a mask in which bit N is set if instruction set N runs on this machine.
std::int32_t usable_isas();

// Returns the widest usable instruction set.
Isa default_isa();

// Returns the executor's instruction set, and refuses one that this processor lacks.
Isa chosen_isa(const dw_executor& executor);

// The instructions that only some processors with an instruction set have.
struct Extensions {
  bool dot_products;    // of small integers: VNNI, or Arm's dotprod
  bool bfloat16_pairs;  // AVX-512 BF16
  bool byte_tables;     // AVX-512 VBMI
};

// Returns the extensions that the executor may use.
Extensions extensions_of(const dw_executor& executor);

// Returns pick(tag), where decltype(tag)::value is the chosen instruction set.
template <class Pick>
auto with_isa(const dw_executor& executor, const Pick& pick) {
  [[maybe_unused]] const Isa isa = chosen_isa(executor);
#ifdef __x86_64__
  if (isa == Isa::kAvx512) return pick(std::integral_constant<Isa, Isa::kAvx512>{});
  if (isa == Isa::kAvx2) return pick(std::integral_constant<Isa, Isa::kAvx2>{});
  return pick(std::integral_constant<Isa, Isa::kSse2>{});
#else
  return pick(std::integral_constant<Isa, Isa::kNeon>{});
#endif
}

}  // namespace dw::cpu
