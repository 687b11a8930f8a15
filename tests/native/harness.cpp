#include "harness.h"

#include <array>
#include <cstdio>
#include <stdexcept>

#include "../emulator/emulator.h"

namespace test {
namespace {

const Case* all_cases = nullptr;

constexpr std::array kIsaNames{"default", "sse2", "avx2", "avx512", "neon"};

int failures_on(const char* where, Where kind, const dw_executor& executor) {
  int failures = 0;
  for (const Case* each = all_cases; each != nullptr; each = each->next) {
    const bool is_general = each->where == Where::kEverywhere && kind != Where::kOnceAtStart;
    if (each->where != kind && !is_general) continue;
    try {
      each->body(executor);
      std::printf("ok %s %s\n", where, each->name);
    } catch (const std::exception& error) {
      std::printf("FAILED %s %s: %s\n", where, each->name, error.what());
      ++failures;
    }
  }
  return failures;
}

}  // namespace

Case::Case(const char* case_name, Where case_where, Body case_body) noexcept
    : name(case_name), where(case_where), body(case_body), next(all_cases) {
  all_cases = this;
}

void fail(const std::string& problem, std::source_location where) {
  throw std::runtime_error(std::string(where.file_name()) + ":" + std::to_string(where.line()) +
                           ": " + problem);
}

}  // namespace test

// With --cpu, leaves out the emulator.
int main(int argc, char** /*argv*/) {
  dw_info info{};
  dw_describe(&info);
  std::printf("default %s\n", test::kIsaNames[static_cast<size_t>(info.default_isa)]);
  int failures = 0;
  for (int32_t isa = DW_ISA_SSE2; isa <= DW_ISA_NEON; ++isa) {
    if ((info.usable_isas & (1 << isa)) == 0) continue;
    dw_executor executor{};
    executor.isa = isa;
    executor.threads = 3;
    executor.gpu = DW_CPU;
    failures +=
        test::failures_on(test::kIsaNames[static_cast<size_t>(isa)], test::Where::kCpu, executor);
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
