// Detects the processor's instruction sets, and picks one for a call.
#include "cpu/isa.h"

#include <atomic>

#include "core/error.h"
#include "platform/processor.h"

namespace dw::cpu {
namespace {

constexpr int32_t bit(int32_t isa) { return 1 << isa; }

int32_t detect() {
#ifdef __x86_64__
  const auto features = platform::x86_features();
  return bit(DW_ISA_SSE2) | (features.avx2 ? bit(DW_ISA_AVX2) : 0) |
         (features.avx512 ? bit(DW_ISA_AVX512) : 0);
#else
  return bit(DW_ISA_NEON);
#endif
}

bool is_usable(int32_t isa) {
  return isa > 0 && isa <= DW_ISA_NEON && (usable_isas() & bit(isa)) != 0;
}

}  // namespace

int32_t usable_isas() {
  // Not a guarded static: a fork could leave its lock held.
  static constinit std::atomic<int32_t> known{0};
  if (known == 0) known = detect();
  return known;
}

Isa default_isa() {
  if (is_usable(DW_ISA_NEON)) return Isa::kNeon;
  if (is_usable(DW_ISA_AVX512)) return Isa::kAvx512;
  return is_usable(DW_ISA_AVX2) ? Isa::kAvx2 : Isa::kSse2;
}

bool multiplies_pairs(Isa isa) {
  static constinit std::atomic<int> known{-1};
  if (known < 0) known = static_cast<int>(platform::x86_features().avx512_bf16);
  return isa == Isa::kAvx512 && known == 1;
}

Isa chosen_isa(const dw_executor& executor) {
  if (executor.isa == DW_ISA_DEFAULT) return default_isa();
  if (!is_usable(executor.isa)) refuse("isa names an instruction set that this processor lacks");
  return static_cast<Isa>(executor.isa);
}

}  // namespace dw::cpu
