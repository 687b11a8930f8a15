#include "platform/processor.h"

#include <atomic>
#include <bit>
#include <cstdint>

#ifdef __x86_64__
#include <cpuid.h>
#else
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace dw::platform {
namespace {

#ifdef __x86_64__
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

Features detect() {
  const unsigned basic = cpuid(1).ecx;
  const bool crc = has_all(basic, bit_PCLMUL);
  if (!has_all(basic, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return {.crc = crc};
  constexpr unsigned kYmm = 0x06;
  constexpr unsigned kZmm = 0xe6;
  constexpr unsigned kAvx512 =
      bit_AVX512F | bit_AVX512CD | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL;
  const unsigned saved = saved_registers();
  const Leaf extended = cpuid(7);
  const unsigned newer = cpuid(7, 1).eax;
  const bool avx2 = has_all(saved, kYmm) && has_all(extended.ebx, bit_AVX2);
  const bool avx512 = avx2 && has_all(saved, kZmm) && has_all(extended.ebx, kAvx512);
  return {.avx2 = avx2,
          .avx512 = avx512,
          .avx512_bf16 = avx512 && has_all(newer, bit_AVX512BF16),
          .avx512_vbmi = avx512 && has_all(extended.ecx, bit_AVX512VBMI),
          .avx512_vnni = avx512 && has_all(extended.ecx, bit_AVX512VNNI),
          .narrow_dots = avx2 && has_all(newer, bit_AVXVNNI),
          .crc = crc,
          .wide_crc = crc && avx2 && has_all(extended.ecx, bit_VPCLMULQDQ)};
}
#else
Features detect() {
  const auto bits = getauxval(AT_HWCAP);
  return {.narrow_dots = (bits & HWCAP_ASIMDDP) != 0, .crc = (bits & HWCAP_CRC32) != 0};
}
#endif

}  // namespace

Features features() {
  // Cached, since a virtual machine takes microseconds over CPUID. Not a guarded static: a fork
  // could leave its lock held.
  constexpr uint64_t kUnknown = UINT64_MAX;
  static constinit std::atomic<uint64_t> known{kUnknown};
  if (known == kUnknown) known = std::bit_cast<uint64_t>(detect());
  return std::bit_cast<Features>(known.load());
}

}  // namespace dw::platform
