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

// Waits for another thread: it spins at first, and then gives way to any that waits for a core.
void wait_until(const std::atomic<std::int64_t>& counter, std::int64_t least);

// One thread's part in a series of parallel loops, within one parallel region.
//
// Every thread makes the same calls to share(). A loop starts when the items of the last are all
// done, and not when the threads have all arrived. So the team may have any size, as Intel's OpenMP
// requires, and a thread that is late holds nobody up.
class Team {
 public:
  // The items of all loops are numbered in one sequence.
  struct Progress {
    alignas(64) std::atomic<std::int64_t> claimed{0};
    alignas(64) std::atomic<std::int64_t> done{0};
  };

  Team(Progress& progress, std::int64_t size) : progress_(&progress), size_(size) {}

  [[nodiscard]] std::int64_t size() const { return size_; }

  // Calls task(first, last), which must not throw, on ranges that cover 0 to `count`. They start
  // long, which keeps memory streaming, and shrink to `grain`, so that the threads end together.
  // Only a later task may read what a task has written.
  template <class Task>
  void share(std::int64_t count, std::int64_t grain, const Task& task) {
    if (size_ == 1) return task(std::int64_t{0}, count);
    const std::int64_t start = end_;
    end_ += count;
    if (count < 2 * grain) grain = count;
    wait_until(progress_->done, start);
    for (std::int64_t first = progress_->claimed; first < end_;) {
      const std::int64_t grains = std::max<std::int64_t>((end_ - first) / (2 * grain * size_), 1);
      const std::int64_t last = std::min(end_, first + (grain * grains));
      if (progress_->claimed.compare_exchange_weak(first, last)) {
        task(first - start, last - start);
        progress_->done += last - first;
        first = progress_->claimed;
      }
    }
  }

 private:
  Progress* progress_;
  std::int64_t size_;
  std::int64_t end_ = 0;
};

// Calls body(team), which must not throw, on each of the executor's threads, and waits for them.
// Work that is small stays on this thread.
template <class Body>
void as_team(const dw_executor& executor, bool is_small, const Body& body) {
  const std::int64_t size = is_small ? 1 : std::max(executor.threads, 1);
  Team::Progress progress;
  parallel_for(executor, size, [&](std::int64_t /*thread*/) {
    Team team(progress, size);
    body(team);
  });
}

// Runs one parallel loop, as Team::share() does.
template <class Task>
void parallel_ranges(const dw_executor& executor, std::int64_t count, std::int64_t grain,
                     const Task& task) {
  if (count == 0) return;
  as_team(executor, count < 2 * grain, [&](Team& team) { team.share(count, grain, task); });
}

}  // namespace dw::platform
