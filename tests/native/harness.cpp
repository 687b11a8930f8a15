// The test runner's list of cases, and its reporting.
#include "harness.h"

#include <cstdio>
#include <stdexcept>

namespace test {
namespace {

const Case* all_cases = nullptr;

}  // namespace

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

Case::Case(const char* case_name, Where case_where, Body case_body) noexcept
    : name(case_name), where(case_where), body(case_body), next(all_cases) {
  all_cases = this;
}

void fail(const std::string& problem, std::source_location where) {
  throw std::runtime_error(std::string(where.file_name()) + ":" + std::to_string(where.line()) +
                           ": " + problem);
}

}  // namespace test
