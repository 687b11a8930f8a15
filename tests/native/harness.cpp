#include "harness.h"

#include <array>
#include <cstdio>
#include <stdexcept>

namespace test {
namespace {

const Case* all_cases = nullptr;

constexpr std::array kIsaNames{"default", "sse2", "avx2", "avx512", "neon"};

int failures_on(const char* where, const dw_executor& executor) {
  int failures = 0;
  for (const Case* each = all_cases; each != nullptr; each = each->next) {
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

Case::Case(const char* case_name, Body case_body) noexcept
    : name(case_name), body(case_body), next(all_cases) {
  all_cases = this;
}

void fail(const std::string& problem, std::source_location where) {
  throw std::runtime_error(std::string(where.file_name()) + ":" + std::to_string(where.line()) +
                           ": " + problem);
}

}  // namespace test

int main() {
  dw_info info{};
  dw_describe(&info);
  std::printf("default %s\n", test::kIsaNames[static_cast<size_t>(info.default_isa)]);
  int failures = 0;
  for (int32_t isa = DW_ISA_SSE2; isa <= DW_ISA_NEON; ++isa) {
    if ((info.usable_isas & (1 << isa)) == 0) continue;
    dw_executor executor{};
    executor.isa = isa;
    executor.threads = 3;
    failures += test::failures_on(test::kIsaNames[static_cast<size_t>(isa)], executor);
  }
  return failures == 0 ? 0 : 1;
}
