// A Transfer is one read or write, which it cuts into blocks.
//
// Direct I/O moves whole units. A read takes the units that its ends lie in, and keeps its own
// part. A write sends its ragged ends through the system's cache, before and after the rest:
// rewriting a whole unit could undo what another process has just put beside them.
//
// On Windows, blocks that pass the file's valid data length are written one at a time, in order.
// One that came early would make NTFS fill the gap with zeros, and so write those bytes twice.
#pragma once

#include <cstdint>
#include <optional>

#include "deepwheel_io.h"
#include "platform/files.h"

namespace dw::io {

class Transfer;

// A block is the part of the file from `first` to `last`.
struct Block {
  Transfer* transfer;
  int64_t first;
  int64_t last;
};

// Tracks one request from opening to closing its file.
// The const functions may run on several threads at once.
class Transfer {
 public:
  explicit Transfer(dw_transfer& request) : request_(&request) {}

  // The schedule calls these in order. After a failure, the rest only clean up.
  void open() noexcept;
  void begin(int64_t block_size) noexcept;
  std::optional<Block> next_block() noexcept;  // may be empty now, and give more after end_block()
  void end_block(const Block& block, const dw_outcome& outcome) noexcept;
  void finish() noexcept;

  [[nodiscard]] bool has_blocks_to_end() const { return next_ < last_ || blocks_out_ > 0; }

  // Returns whether the result would depend on which of the two ran first.
  [[nodiscard]] bool conflicts_with(const Transfer& other) const;

  [[nodiscard]] const platform::File& file() const { return file_; }

  // Returns the operation on the caller's memory for a part of the file.
  [[nodiscard]] platform::Operation part(int64_t first, int64_t last) const;

  [[nodiscard]] dw_outcome move_buffered(int64_t first, int64_t last) const noexcept;

 private:
  [[nodiscard]] bool is_write() const { return request_->is_write != 0; }
  [[nodiscard]] int64_t end() const { return request_->offset + request_->bytes; }
  [[nodiscard]] bool has_failed() const { return outcome_.state != DW_MOVED; }
  [[nodiscard]] bool extends(const Block& block) const {
    return valid_length_ && block.last > *valid_length_;
  }
  void record(const dw_outcome& outcome);
  void take_back_growth() const noexcept;

  dw_transfer* request_;
  platform::File file_;
  dw_outcome outcome_{.state = DW_MOVED, .error = 0, .file_size = 0};
  std::optional<int64_t> old_size_;
  std::optional<int64_t> valid_length_;  // at the start of a write, on Windows
  bool is_extending_ = false;            // whether a block past it is in flight
  int64_t block_size_ = 0;
  int64_t next_ = 0;  // Blocks are still to be handed out from here
  int64_t last_ = 0;  // to here.
  int64_t blocks_out_ = 0;
};

inline int64_t round_down(int64_t value, int64_t unit) { return value / unit * unit; }
inline int64_t round_up(int64_t value, int64_t unit) { return round_down(value + unit - 1, unit); }

}  // namespace dw::io
