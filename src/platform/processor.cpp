#include "platform/processor.h"

#ifdef __x86_64__
#include <cpuid.h>

#include <atomic>

namespace dw::platform {
namespace {

struct Leaf {
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
};

Leaf cpuid(unsigned number, unsigned part = 0) {
  Leaf leaf;  // stays zero if the processor has no such leaf
  __get_cpuid_count(number, part, &leaf.eax, &leaf.ebx, &leaf.ecx, &leaf.edx);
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
  const bool avx512 = avx2 && has_all(saved, kZmm) && has_all(extended, kAvx512);
  return {.avx2 = avx2,
          .avx512 = avx512,
          .avx512_bf16 = avx512 && has_all(cpuid(7, 1).eax, bit_AVX512BF16)};
}

CrcFeatures crc_features() {
  // Cached, since a virtual machine takes microseconds over CPUID. Not a guarded static: a fork
  // could leave its lock held.
  static constinit std::atomic<int> level{-1};
  if (level < 0) {
    const bool wide = x86_features().avx2 && has_all(cpuid(7).ecx, bit_VPCLMULQDQ);
    level = has_all(cpuid(1).ecx, bit_PCLMUL) ? 1 + static_cast<int>(wide) : 0;
  }
  return {.basic = level >= 1, .wide = level >= 2};
}

}  // namespace dw::platform
#else
#include <asm/hwcap.h>
#include <sys/auxv.h>

namespace dw::platform {

X86Features x86_features() { return {}; }

CrcFeatures crc_features() {
  return {.basic = (getauxval(AT_HWCAP) & HWCAP_CRC32) != 0, .wide = false};
}

}  // namespace dw::platform
#endif
