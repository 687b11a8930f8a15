#include "machine.h"

#include <algorithm>
#include <array>
#include <span>

#include "fiber.h"
#include "memory.h"

namespace emulator {
namespace {

constexpr unsigned kWarpSize = 32;
constexpr int kIllegalAddress = 700;
constexpr int kMisalignedAddress = 716;
constexpr int kLaunchFailed = 719;

enum class State : std::uint8_t { kReady, kAtShuffle, kAtBarrier, kDone };

struct Thread {
  Fiber* fiber;  // made once, and used for every block
  State state;
  std::uint64_t offered;
  std::uint64_t received;
  unsigned distance;
};

// The driver lets one launch run at a time.
struct Machine {
  std::array<Thread, 1024> threads;
  const Kernel* kernel;
  const void* arguments;
  unsigned block;
  unsigned thread;
  int error;
} machine{};

const Kernel* all_kernels = nullptr;

void pause(State state) {
  Thread& self = machine.threads[machine.thread];
  self.state = state;
  yield(self.fiber);
}

void thread_main() {
  while (true) {
    machine.kernel->body(machine.arguments);
    pause(State::kDone);
  }
}

bool all_are(std::span<const Thread> threads, State state) {
  return std::ranges::all_of(threads, [&](const Thread& each) { return each.state == state; });
}

// Runs a warp as far as it can go without the others.
void run_warp(unsigned first) {
  const std::span lanes(&machine.threads[first], kWarpSize);
  while (true) {
    for (unsigned lane = 0; lane < kWarpSize; ++lane) {
      machine.thread = first + lane;
      if (lanes[lane].state == State::kReady) resume(lanes[lane].fiber);
    }
    if (!all_are(lanes, State::kAtShuffle)) return;
    for (unsigned lane = 0; lane < kWarpSize; ++lane) {
      lanes[lane].received = lanes[(lane ^ lanes[lane].distance) % kWarpSize].offered;
      lanes[lane].state = State::kReady;
    }
  }
}

void run_block(std::span<Thread> threads, bool backwards) {
  const auto warps = static_cast<unsigned>(threads.size()) / kWarpSize;
  do {
    for (Thread& thread : threads) {
      if (thread.fiber == nullptr) thread.fiber = make_fiber(thread_main);
      thread.state = State::kReady;
    }
    for (unsigned warp = 0; warp < warps; ++warp) {
      run_warp((backwards ? warps - 1 - warp : warp) * kWarpSize);
    }
  } while (all_are(threads, State::kAtBarrier));
  if (all_are(threads, State::kDone)) return;
  machine.error = kLaunchFailed;  // Some wait for threads that will never come.
  for (Thread& thread : threads) thread.fiber = nullptr;
}

}  // namespace

Kernel::Kernel(const char* kernel_name, size_t bytes, Body kernel_body) noexcept
    : name(kernel_name), argument_bytes(bytes), body(kernel_body), next(all_kernels) {
  all_kernels = this;
}

const Kernel* Kernel::find(std::string_view name) {
  const Kernel* each = all_kernels;
  while (each != nullptr && each->name != name) each = each->next;
  return each;
}

int run_grid(const Kernel& kernel, const void* arguments, unsigned blocks, unsigned threads,
             bool backwards) {
  machine.kernel = &kernel;
  machine.arguments = arguments;
  machine.error = 0;
  const KernelAccess access(arguments, kernel.argument_bytes);
  for (unsigned block = 0; block < blocks && machine.error == 0; ++block) {
    machine.block = backwards ? blocks - 1 - block : block;
    run_block(std::span(machine.threads).first(threads), backwards);
    if (KernelAccess::has_strayed()) return kIllegalAddress;
  }
  return machine.error;
}

Index thread_index() { return {machine.thread}; }
Index block_index() { return {machine.block}; }

bool check_alignment(const void* address, size_t bytes) {
  if (reinterpret_cast<std::uintptr_t>(address) % bytes != 0) machine.error = kMisalignedAddress;
  return machine.error == 0;
}

void wait_for_block() { pause(State::kAtBarrier); }

std::uint64_t exchange(unsigned mask, std::uint64_t value, unsigned distance) {
  if (mask != 0xffffffffU) machine.error = kLaunchFailed;  // Only whole warps are emulated.
  Thread& self = machine.threads[machine.thread];
  self.offered = value;
  self.distance = distance;
  pause(State::kAtShuffle);
  return self.received;
}

}  // namespace emulator
