// A test runner small enough to build for every target with nothing but the compiler.
#pragma once

#include <source_location>
#include <string>
#include <vector>

#include "deepwheel.h"

namespace test {

using Body = void (*)(const dw_executor& executor);

// Registers a test, which runs once on each executor that this machine has.
struct Case {
  Case(const char* name, Body body) noexcept;

  const char* name;
  Body body;
  const Case* next;
};

// Ends the current test.
[[noreturn]] void fail(const std::string& problem,
                       std::source_location where = std::source_location::current());

inline void expect(bool holds, const char* what,
                   std::source_location where = std::source_location::current()) {
  if (!holds) fail(std::string("expected: ") + what, where);
}

}  // namespace test
