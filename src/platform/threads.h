#pragma once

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
  } queue{&task, count, 0};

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

}  // namespace dw::platform
