#include "io/worker.h"

#include <algorithm>
#include <numeric>

#include "platform/memory.h"

namespace dw::io {

Worker::Worker(Schedule& schedule, size_t queue_depth)
    : schedule_(&schedule),
      queue_(platform::DirectQueue::create(queue_depth)),
      slots_(queue_depth),
      free_slots_(queue_depth) {
  std::iota(free_slots_.begin(), free_slots_.end(), 0);
  thread_ = std::thread([this] { run(); });
}

Worker::~Worker() {
  thread_.join();
  for (const Slot& slot : slots_) {
    if (slot.spare != nullptr) platform::free_pages(slot.spare, slot.spare_bytes);
  }
}

// NOLINTNEXTLINE(bugprone-exception-escape): free_slots_ never outgrows its first size.
void Worker::run() noexcept {
  while (true) {
    const bool is_idle = free_slots_.size() == slots_.size();
    std::optional<Block> block;
    if (!free_slots_.empty()) block = is_idle ? schedule_->wait_and_take() : schedule_->take();
    if (block) {
      start(*block);
    } else if (is_idle) {
      break;
    } else {
      end(queue_->finish());
    }
  }
  queue_.reset();  // Linux takes tens of milliseconds over this, so the threads do it together.
}

// Sets the slot's direct operation. Returns false if the block cannot use direct I/O.
bool Worker::prepare_direct(Slot& slot) {
  const auto [transfer, first, last] = slot.block;
  if (transfer->file().direct() == platform::kNoHandle) return false;
  const int64_t unit = transfer->file().unit();
  const platform::Operation wanted = transfer->part(first, last);
  slot.direct = wanted;
  if ((first | last | reinterpret_cast<int64_t>(wanted.memory)) % unit == 0) return true;

  slot.direct.offset = round_down(first, unit);
  slot.direct.bytes = round_up(last, unit) - slot.direct.offset;
  if (slot.spare_bytes < slot.direct.bytes) {
    char* const larger = platform::allocate_pages(slot.direct.bytes);
    if (larger == nullptr) return false;
    if (slot.spare != nullptr) platform::free_pages(slot.spare, slot.spare_bytes);
    slot.spare = larger;
    slot.spare_bytes = slot.direct.bytes;
  }
  slot.direct.memory = slot.spare;
  if (wanted.is_write) std::copy_n(wanted.memory, wanted.bytes, slot.spare);
  return true;
}

void Worker::start(const Block& block) {
  const size_t index = free_slots_.back();
  free_slots_.pop_back();
  Slot& slot = slots_[index];
  slot.block = block;
  if (!prepare_direct(slot)) {
    end({.slot = index, .bytes = 0, .error = 0});
  } else if (const auto done = queue_->start(index, block.transfer->file().direct(), slot.direct)) {
    end(*done);
  }
}

// Completes a block, and moves what direct I/O left with buffered I/O, which needs no alignment.
void Worker::end(const platform::Completion& completion) {
  const Slot& slot = slots_[completion.slot];
  const auto [transfer, first, last] = slot.block;
  const int64_t reached = completion.bytes == 0
                              ? first
                              : std::clamp(slot.direct.offset + completion.bytes, first, last);
  if (reached > first && !slot.direct.is_write && slot.direct.memory == slot.spare) {
    std::copy_n(slot.spare + (first - slot.direct.offset), reached - first,
                transfer->part(first, last).memory);
  }
  schedule_->end_block(slot.block, completion.error == 0 ? transfer->move_buffered(reached, last)
                                                         : dw_outcome{.state = DW_NOT_MOVED,
                                                                      .error = completion.error,
                                                                      .file_size = 0});
  free_slots_.push_back(completion.slot);
}

}  // namespace dw::io
