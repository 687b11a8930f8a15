// A Worker is a thread that keeps a queue of blocks in flight.
#pragma once

#include <memory>
#include <thread>
#include <vector>

#include "io/schedule.h"
#include "platform/files.h"

namespace dw::io {

class Worker {
 public:
  Worker(Schedule& schedule, size_t queue_depth);
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  ~Worker();  // Close the schedule first.

 private:
  struct Slot {
    Block block{};
    platform::Operation direct{};
    char* spare = nullptr;  // a bounce buffer, for memory that direct I/O cannot use
    int64_t spare_bytes = 0;
  };

  void run() noexcept;
  void start(const Block& block);
  void end(const platform::Completion& completion);
  static bool prepare_direct(Slot& slot);

  Schedule* schedule_;
  std::unique_ptr<platform::DirectQueue> queue_;
  std::vector<Slot> slots_;
  std::vector<size_t> free_slots_;
  std::thread thread_;
};

}  // namespace dw::io
