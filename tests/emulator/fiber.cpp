#include "fiber.h"

#include <cstddef>

namespace {
constexpr size_t kStackBytes = size_t{32} << 10;
}

#ifdef _WIN32
#include <windows.h>

namespace emulator {

struct Fiber {
  void (*main)();
  void* handle;
  void* caller;
};

Fiber* make_fiber(void (*main)()) {
  auto* fiber = new Fiber{main, nullptr, nullptr};
  const auto start = [](void* self) { static_cast<Fiber*>(self)->main(); };
  fiber->handle = CreateFiberEx(kStackBytes, kStackBytes, 0, start, fiber);
  return fiber;
}

void resume(Fiber* fiber) {
  thread_local void* const this_thread = ConvertThreadToFiber(nullptr);
  fiber->caller = this_thread;
  SwitchToFiber(fiber->handle);
}

void yield(Fiber* self) { SwitchToFiber(self->caller); }

}  // namespace emulator
#else
#include <ucontext.h>

#include <array>

namespace emulator {

struct Fiber {
  ucontext_t context;
  ucontext_t caller;
  alignas(64) std::array<char, kStackBytes> stack;
};

Fiber* make_fiber(void (*main)()) {
  auto* fiber = new Fiber{};
  getcontext(&fiber->context);
  fiber->context.uc_stack.ss_sp = fiber->stack.data();
  fiber->context.uc_stack.ss_size = fiber->stack.size();
  makecontext(&fiber->context, main, 0);
  return fiber;
}

void resume(Fiber* fiber) { swapcontext(&fiber->caller, &fiber->context); }
void yield(Fiber* self) { swapcontext(&self->context, &self->caller); }

}  // namespace emulator
#endif
