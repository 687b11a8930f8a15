// Hands out the blocks of transfers in the order of their arrival. A transfer starts while earlier
// ones are in flight, unless it conflicts with one.
#pragma once

#include <chrono>
#include <condition_variable>
#include <list>
#include <mutex>
#include <optional>

#include "io/transfer.h"

namespace dw::io {

class Schedule {
 public:
  explicit Schedule(int64_t block_size) : block_size_(block_size) {}

  // Callers of the engine use these, which never wait for the disk while they hold a lock.
  void add(dw_transfer& request);
  bool wait_for_all(std::chrono::milliseconds patience);
  void close();

  // Workers use these. take() is empty if no block is ready, and wait_and_take() only once the
  // schedule is closed and every transfer has finished.
  std::optional<Block> take();
  std::optional<Block> wait_and_take();
  // Wakes no other worker for a block that this releases, so the caller must take() again.
  void end_block(const Block& block, const dw_outcome& outcome);

 private:
  bool start_next();
  void finish_if_done(Transfer& transfer);

  int64_t block_size_;

  std::mutex inbox_mutex_;
  std::condition_variable changed_;
  std::list<Transfer> inbox_;  // A worker only moves these nodes, so it needs no memory.
  int64_t changes_ = 0;
  int64_t unfinished_ = 0;
  bool is_closed_ = false;

  std::mutex workers_mutex_;    // taken before the other
  std::list<Transfer> opened_;  // at most one, which waits for a conflict to pass
  std::list<Transfer> running_;
};

}  // namespace dw::io
