// A test runner small enough to build for every target with nothing but the compiler.
#pragma once

#include <cstdint>
#include <source_location>
#include <string>

#include "deepwheel.h"

namespace test {

using Body = void (*)(const dw_executor& executor);

enum class Where : std::uint8_t { kEverywhere, kCpu, kGpu, kOnceAtStart };

// Registers a test. It runs on each instruction set that this machine has, and on an emulated GPU
// with its warps in each order.
struct Case {
  Case(const char* case_name, Body case_body) noexcept
      : Case(case_name, Where::kEverywhere, case_body) {}
  Case(const char* name, Where where, Body body) noexcept;

  const char* name;
  Where where;
  Body body;
  const Case* next;
};

// Runs the tests of that kind, and prints a line for each.
int failures_on(const char* where, Where kind, const dw_executor& executor);

// Fails the current test, and ends it.
[[noreturn]] void fail(const std::string& problem,
                       std::source_location where = std::source_location::current());

inline void expect(bool holds, const char* what,
                   std::source_location where = std::source_location::current()) {
  if (!holds) fail(std::string("expected: ") + what, where);
}

}  // namespace test
