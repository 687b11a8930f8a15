#include "fiber.h"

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
#include <csetjmp>

namespace emulator {

struct Fiber {
  ucontext_t context;
  ucontext_t caller;
  std::jmp_buf inside;
  std::jmp_buf outside;
  bool has_started;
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

#ifdef __SANITIZE_ADDRESS__
void resume(Fiber* fiber) { swapcontext(&fiber->caller, &fiber->context); }
void yield(Fiber* self) { swapcontext(&self->context, &self->caller); }
#else
// swapcontext makes a system call each time, but ASan cannot follow a jump to another stack.
void resume(Fiber* fiber) {
  if (_setjmp(fiber->outside) != 0) return;
  if (fiber->has_started) _longjmp(fiber->inside, 1);
  fiber->has_started = true;
  setcontext(&fiber->context);
}

void yield(Fiber* self) {
  if (_setjmp(self->inside) == 0) _longjmp(self->outside, 1);
}
#endif

}  // namespace emulator
#endif
