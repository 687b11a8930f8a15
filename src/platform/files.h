// Wraps the system's file calls, and adds no policy. Each system has its own source file.
#pragma once

#include <array>
#include <cstdint>
#include <exception>
#include <memory>
#include <optional>

namespace dw::platform {

using Handle = std::intptr_t;  // a descriptor, or a HANDLE
constexpr Handle kNoHandle = -1;

struct SystemError : std::exception {
  explicit SystemError(std::int32_t system_code) : code(system_code) {}
  std::int32_t code;  // errno, or GetLastError()
};

struct Operation {
  bool is_write;
  char* memory;
  std::int64_t bytes;  // below 2 GiB
  std::int64_t offset;
};

// A File holds two handles: one for buffered I/O, and one for direct I/O if the file system allows.
// Functions that are not noexcept throw SystemError.
class File {
 public:
  File() = default;
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File() { close(); }

  // Opens `lent` anew, so that its flags do not matter, or else `path`. Writing creates the file.
  void open(const void* path, Handle lent, bool for_writing);

  // Returns the system's code or 0: a network drive may report a failed write only now.
  std::int32_t close() noexcept;

  [[nodiscard]] Handle direct() const noexcept { return direct_; }

  // Returns the alignment of a direct operation's address, size and offset.
  [[nodiscard]] std::int64_t unit() const noexcept { return unit_; }

  [[nodiscard]] bool is_same_as(const File& other) const noexcept { return id_ == other.id_; }

  // Returns the size in bytes, or nothing for a device.
  [[nodiscard]] std::optional<std::int64_t> size() const;
  void cut_to(std::int64_t size) const;

  // Returns Windows' valid data length: how far the file has been written, which may be less than
  // its size. A write that starts past it first fills the gap with zeros. Empty on Linux.
  [[nodiscard]] std::optional<std::int64_t> valid_length() const;

  // Lengthens the file ahead of the writes, where that helps them. Never shortens it.
  void reserve(std::int64_t offset, std::int64_t bytes) const;

  // Waits, and returns the bytes moved: perhaps fewer than asked, and 0 at the file's end.
  [[nodiscard]] std::int64_t move_buffered(const Operation& operation) const;

 private:
  Handle buffered_ = kNoHandle;
  Handle direct_ = kNoHandle;
  std::int64_t unit_ = 1;
  std::array<std::uint64_t, 2> id_{};
};

struct Completion {
  std::size_t slot;
  std::int64_t bytes;  // 0 if the system declined the operation, and a buffered one may do better
  std::int32_t error;  // the system's code, or 0
};

// A DirectQueue holds one thread's asynchronous direct operations.
class DirectQueue {
 public:
  static std::unique_ptr<DirectQueue> create(std::size_t depth);

  DirectQueue() = default;
  DirectQueue(const DirectQueue&) = delete;
  DirectQueue& operator=(const DirectQueue&) = delete;
  virtual ~DirectQueue() = default;

  // Starts an operation in a free slot, and returns its completion if it ended at once.
  virtual std::optional<Completion> start(std::size_t slot, Handle file,
                                          const Operation& operation) noexcept = 0;

  // Waits for one operation in flight, and returns its completion.
  virtual Completion finish() noexcept = 0;
};

}  // namespace dw::platform
