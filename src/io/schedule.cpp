#include "io/schedule.h"

#include <algorithm>

namespace dw::io {

void Schedule::add(dw_transfer& request) {
  const std::scoped_lock lock(inbox_mutex_);
  inbox_.emplace_back(request);
  ++unfinished_;
  ++changes_;
  changed_.notify_all();
}

bool Schedule::wait_for_all(std::chrono::milliseconds patience) {
  std::unique_lock lock(inbox_mutex_);
  return changed_.wait_for(lock, patience, [&] { return unfinished_ == 0; });
}

void Schedule::close() {
  const std::scoped_lock lock(inbox_mutex_);
  is_closed_ = true;
  ++changes_;
  changed_.notify_all();
}

std::optional<Block> Schedule::take() {
  const std::scoped_lock lock(workers_mutex_);
  while (true) {
    // Any of them may have a block: one that extends its file releases them one at a time.
    for (Transfer& each : running_) {
      if (const auto block = each.next_block()) return block;
    }
    if (!start_next()) return std::nullopt;
  }
}

std::optional<Block> Schedule::wait_and_take() {
  std::unique_lock lock(inbox_mutex_);
  while (!is_closed_ || unfinished_ > 0) {
    const int64_t seen = changes_;
    lock.unlock();
    if (const auto block = take()) return block;
    lock.lock();
    changed_.wait(lock, [&] { return changes_ != seen; });
  }
  return std::nullopt;
}

void Schedule::end_block(const Block& block, const dw_outcome& outcome) {
  const std::scoped_lock lock(workers_mutex_);
  block.transfer->end_block(block, outcome);
  finish_if_done(*block.transfer);
}

bool Schedule::start_next() {
  if (opened_.empty()) {
    std::unique_lock lock(inbox_mutex_);
    if (inbox_.empty()) return false;
    opened_.splice(opened_.end(), inbox_, inbox_.begin());
    lock.unlock();
    opened_.front().open();
  }
  Transfer& next = opened_.front();
  const auto is_in_the_way = [&](const Transfer& each) { return each.conflicts_with(next); };
  if (std::ranges::any_of(running_, is_in_the_way)) return false;
  running_.splice(running_.end(), opened_);
  next.begin(block_size_);
  finish_if_done(next);
  return true;
}

void Schedule::finish_if_done(Transfer& transfer) {
  if (transfer.has_blocks_to_end()) return;
  transfer.finish();
  running_.remove_if([done = &transfer](const Transfer& each) { return &each == done; });
  const std::scoped_lock lock(inbox_mutex_);
  --unfinished_;
  ++changes_;
  changed_.notify_all();
}

}  // namespace dw::io
