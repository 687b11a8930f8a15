// Detects the processor's instruction sets, and picks one for a call.
#include "cpu/isa.h"

#include "core/error.h"
#include "platform/processor.h"

namespace dw::cpu {
namespace {

constexpr int32_t bit(int32_t isa) { return 1 << isa; }

bool is_usable(int32_t isa) {
  return isa > 0 && isa <= DW_ISA_NEON && (usable_isas() & bit(isa)) != 0;
}

}  // namespace

int32_t usable_isas() {
#ifdef __x86_64__
  const platform::Features has = platform::features();
  return bit(DW_ISA_SSE2) | (has.avx2 ? bit(DW_ISA_AVX2) : 0) |
         (has.avx512 ? bit(DW_ISA_AVX512) : 0);
#else
  return bit(DW_ISA_NEON);
#endif
}

Isa default_isa() {
  if (is_usable(DW_ISA_NEON)) return Isa::kNeon;
  if (is_usable(DW_ISA_AVX512)) return Isa::kAvx512;
  return is_usable(DW_ISA_AVX2) ? Isa::kAvx2 : Isa::kSse2;
}

Isa chosen_isa(const dw_executor& executor) {
  const int32_t isa = executor.isa & ~DW_ISA_PLAIN;
  if (isa == DW_ISA_DEFAULT) return default_isa();
  if (!is_usable(isa)) refuse("isa names an instruction set that this processor lacks");
  return static_cast<Isa>(isa);
}

Extensions extensions_of(const dw_executor& executor) {
  const Isa isa = chosen_isa(executor);
  if ((executor.isa & DW_ISA_PLAIN) != 0 || isa == Isa::kSse2) return {};
  const platform::Features has = platform::features();
  if (isa != Isa::kAvx512) return {.dot_products = has.narrow_dots};
  return {.dot_products = has.avx512_vnni,
          .bfloat16_pairs = has.avx512_bf16,
          .byte_tables = has.avx512_vbmi};
}

}  // namespace dw::cpu
