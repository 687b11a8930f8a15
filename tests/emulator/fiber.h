#pragma once

#include <cstddef>

namespace emulator {

constexpr size_t kStackBytes = size_t{32} << 10;

struct Fiber;

// `main` starts at the first resume(), and never returns. Fibers live as long as the process.
Fiber* make_fiber(void (*main)());

// Runs the fiber until it yields.
void resume(Fiber* fiber);
void yield(Fiber* self);

}  // namespace emulator
