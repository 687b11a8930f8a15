// Runs the native tests on each usable instruction set, with its extensions and without, and then
// on the emulated GPU.
#include <array>
#include <cstdio>

#include "../emulator/emulator.h"
#include "harness.h"

constexpr std::array kIsaNames{"default", "sse2", "avx2", "avx512", "neon"};
constexpr std::array kPlainNames{"", "", "avx2-plain", "avx512-plain", "neon-plain"};

// The argument --cpu leaves out the emulator.
int main(int argc, char** /*argv*/) {
  dw_info info{};
  dw_describe(&info);
  std::printf("default %s\n", kIsaNames[static_cast<size_t>(info.default_isa)]);
  int failures = 0;
  for (int32_t isa = DW_ISA_SSE2; isa <= DW_ISA_NEON; ++isa) {
    if ((info.usable_isas & (1 << isa)) == 0) continue;
    dw_executor executor{};
    executor.isa = isa;
    executor.threads = 3;
    executor.gpu = DW_CPU;
    failures += test::failures_on(kIsaNames[static_cast<size_t>(isa)], test::Where::kCpu, executor);
    if (isa == DW_ISA_SSE2) continue;
    executor.isa |= DW_ISA_PLAIN;
    failures +=
        test::failures_on(kPlainNames[static_cast<size_t>(isa)], test::Where::kCpu, executor);
  }
  if (argc == 1) {
    const dw_executor first_gpu{};
    failures += test::failures_on("emulator", test::Where::kOnceAtStart, first_gpu);
    failures += test::failures_on("emulator", test::Where::kGpu, first_gpu);
    emulator_run_warps_backwards(1);
    failures += test::failures_on("backwards", test::Where::kGpu, first_gpu);
  }
  return failures == 0 ? 0 : 1;
}
