#include "io/transfer.h"

#include <algorithm>
#include <utility>

namespace dw::io {

using platform::SystemError;

void Transfer::open() noexcept {
  try {
    file_.open(request_->path, request_->handle, is_write());
  } catch (const SystemError& error) {
    record({.state = DW_NOT_OPENED, .error = error.code, .file_size = 0});
  }
}

void Transfer::begin(int64_t block_size) noexcept {
  if (has_failed() || request_->bytes == 0) return;
  const int64_t unit = file_.unit();
  block_size_ = round_up(block_size, unit);
  next_ = request_->offset;
  last_ = end();
  try {
    old_size_ = file_.size();
    const int64_t size = old_size_.value_or(end());
    if (size < end() && !is_write()) {
      record({.state = DW_FILE_TOO_SHORT, .error = 0, .file_size = size});
      return;
    }
    if (is_write()) valid_length_ = file_.valid_length();
    const int64_t first_new = std::max(size, next_);
    if (end() - first_new > block_size_) file_.reserve(first_new, end() - first_new);
  } catch (const SystemError& error) {
    record({.state = DW_NOT_MOVED, .error = error.code, .file_size = 0});
    return;
  }
  if (is_write()) {
    next_ = std::min(round_up(next_, unit), end());
    last_ = std::max(round_down(end(), unit), next_);
    record(move_buffered(request_->offset, next_));
  }
}

std::optional<Block> Transfer::next_block() noexcept {
  if (next_ >= last_) return std::nullopt;
  const Block block{.transfer = this,
                    .first = next_,
                    .last = std::min(round_down(next_, file_.unit()) + block_size_, last_)};
  if (extends(block) && std::exchange(is_extending_, true)) return std::nullopt;
  next_ = block.last;
  ++blocks_out_;
  return block;
}

void Transfer::end_block(const Block& block, const dw_outcome& outcome) noexcept {
  if (extends(block)) is_extending_ = false;
  --blocks_out_;
  record(outcome);
}

void Transfer::finish() noexcept {
  if (is_write() && request_->bytes > 0) {
    if (!has_failed()) record(move_buffered(last_, end()));
    if (has_failed()) take_back_growth();
  }
  if (const int32_t error = file_.close(); error != 0)
    record({.state = DW_NOT_MOVED, .error = error, .file_size = 0});
  request_->outcome = outcome_;
}

bool Transfer::conflicts_with(const Transfer& other) const {
  const auto start = [](const dw_transfer* each) {
    return reinterpret_cast<int64_t>(each->memory);
  };
  const bool shares_memory = start(request_) < start(other.request_) + other.request_->bytes &&
                             start(other.request_) < start(request_) + request_->bytes;
  return (file_.is_same_as(other.file_) && (is_write() || other.is_write())) ||
         (shares_memory && (!is_write() || !other.is_write()));
}

platform::Operation Transfer::part(int64_t first, int64_t last) const {
  char* const memory = static_cast<char*>(request_->memory) + (first - request_->offset);
  return {.is_write = is_write(), .memory = memory, .bytes = last - first, .offset = first};
}

dw_outcome Transfer::move_buffered(int64_t first, int64_t last) const noexcept {
  try {
    while (first < last) {
      const int64_t moved = file_.move_buffered(part(first, last));
      if (moved == 0)
        return {.state = DW_FILE_TOO_SHORT, .error = 0, .file_size = file_.size().value_or(first)};
      first += moved;
    }
    return {.state = DW_MOVED, .error = 0, .file_size = 0};
  } catch (const SystemError& error) {
    return {.state = DW_NOT_MOVED, .error = error.code, .file_size = 0};
  }
}

void Transfer::record(const dw_outcome& outcome) {
  if (has_failed() || outcome.state == DW_MOVED) return;
  outcome_ = outcome;
  next_ = last_;
}

// Truncates what a failed write added. At full length, a file with holes would pass for complete.
void Transfer::take_back_growth() const noexcept {
  if (!old_size_) return;
  try {
    const int64_t keep = std::max(*old_size_, request_->offset);
    const int64_t size = file_.size().value_or(0);
    if (keep < size && size <= end()) file_.cut_to(keep);  // More is another writer's.
  } catch (const SystemError&) {
    return;  // The first failure is the one to report.
  }
}

}  // namespace dw::io
