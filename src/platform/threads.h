#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "deepwheel.h"
#include "platform/pool.h"

namespace dw::platform {

// Runs `work` on several of the executor's threads at once, and waits for them.
void run_on_threads(const dw_executor& executor, Work work, void* context);

// Calls task(0) to task(count - 1), which must not throw. Each thread takes the next index when it
// is free, since cores differ in speed.
template <class Task>
void parallel_for(const dw_executor& executor, std::int64_t count, const Task& task) {
  struct Queue {
    const Task* task = nullptr;
    std::int64_t count = 0;
    std::atomic<std::int64_t> next;
  } queue{.task = &task, .count = count, .next = 0};

  const Work drain = [](void* context) noexcept {
    auto& shared = *static_cast<Queue*>(context);
    for (auto index = shared.next++; index < shared.count; index = shared.next++) {
      (*shared.task)(index);
    }
  };
  if (count > 1 && executor.threads > 1) {
    run_on_threads(executor, drain, &queue);
  } else {
    drain(&queue);
  }
}

// Calls task(first, last), which must not throw, on ranges that cover 0 to `count`. They start
// long, which keeps memory streaming, and shrink to `grain`, so that the threads end together.
template <class Task>
void parallel_ranges(const dw_executor& executor, std::int64_t count, std::int64_t grain,
                     const Task& task) {
  if (count == 0) return;
  if (count < 2 * grain || executor.threads <= 1) return task(std::int64_t{0}, count);
  std::atomic<std::int64_t> next{0};
  parallel_for(executor, executor.threads, [&](std::int64_t /*thread*/) {
    for (std::int64_t first = next; first < count;) {
      const std::int64_t share = (count - first) / (2 * grain * executor.threads);
      const std::int64_t last = std::min(count, first + (grain * std::max<std::int64_t>(share, 1)));
      if (next.compare_exchange_weak(first, last)) {
        task(first, last);
        first = next;
      }
    }
  });
}

}  // namespace dw::platform
