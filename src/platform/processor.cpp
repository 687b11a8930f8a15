#include "platform/processor.h"

#ifdef __x86_64__
#include <cpuid.h>

namespace dw::platform {
namespace {

struct Leaf {
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
};

Leaf cpuid(unsigned number) {
  Leaf leaf;  // stays zero if the processor has no such leaf
  __get_cpuid_count(number, 0, &leaf.eax, &leaf.ebx, &leaf.ecx, &leaf.edx);
  return leaf;
}

// Which register files the operating system saves when it switches threads.
unsigned saved_registers() {
  unsigned low = 0;  // NOLINT(misc-const-correctness): the instruction writes it
  __asm__ volatile("xgetbv" : "=a"(low) : "c"(0) : "edx");
  return low;
}

bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

}  // namespace

X86Features x86_features() {
  if (!has_all(cpuid(1).ecx, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return {};
  constexpr unsigned kYmm = 0x06;
  constexpr unsigned kZmm = 0xe6;
  constexpr unsigned kAvx512 =
      bit_AVX512F | bit_AVX512CD | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL;
  const unsigned saved = saved_registers();
  const unsigned extended = cpuid(7).ebx;
  const bool avx2 = has_all(saved, kYmm) && has_all(extended, bit_AVX2);
  return {.avx2 = avx2, .avx512 = avx2 && has_all(saved, kZmm) && has_all(extended, kAvx512)};
}

}  // namespace dw::platform
#else
dw::platform::X86Features dw::platform::x86_features() { return {}; }
#endif
