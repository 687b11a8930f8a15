// Implements files.h with Linux's kernel AIO, without libaio. Containers often forbid io_uring.
#ifndef _WIN32
#include <fcntl.h>
#include <linux/aio_abi.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <utility>
#include <vector>

#include "platform/files.h"

namespace dw::platform {
namespace {

template <class Call>
auto uninterrupted(const Call& call) {
  auto result = call();
  while (result < 0 && errno == EINTR) result = call();
  return result;
}

template <class Call>
auto checked(const Call& call) {
  const auto result = uninterrupted(call);
  if (result < 0) throw SystemError(errno);
  return result;
}

int descriptor(Handle handle) { return static_cast<int>(handle); }

ssize_t move(Handle file, const Operation& operation) {
  const auto bytes = static_cast<size_t>(operation.bytes);
  return operation.is_write ? pwrite(descriptor(file), operation.memory, bytes, operation.offset)
                            : pread(descriptor(file), operation.memory, bytes, operation.offset);
}

struct stat status_of(Handle file) {
  struct stat status{};
  checked([&] { return fstat(descriptor(file), &status); });
  return status;
}

// Converts the kernel's result, which is a byte count or a negated errno.
Completion completion(size_t slot, std::int64_t result) {
  const auto error = static_cast<std::int32_t>(result < 0 ? -result : 0);
  const bool is_declined = error == EINVAL || error == EOPNOTSUPP || error == EAGAIN ||
                           error == EINTR || error == ENOMEM || error == EFAULT;
  return {
      .slot = slot, .bytes = std::max<std::int64_t>(result, 0), .error = is_declined ? 0 : error};
}

class KernelQueue final : public DirectQueue {
 public:
  // A sandbox may lack AIO, or fs.aio-max-nr be used up. Then each operation waits by itself.
  explicit KernelQueue(size_t depth) : is_in_flight_(depth) {
    if (syscall(SYS_io_setup, depth, &context_) < 0) context_ = 0;
  }

  ~KernelQueue() override { destroy(); }

  std::optional<Completion> start(size_t slot, Handle file,
                                  const Operation& operation) noexcept override {
    iocb request{};
    request.aio_data = slot;
    request.aio_lio_opcode = operation.is_write ? IOCB_CMD_PWRITE : IOCB_CMD_PREAD;
    request.aio_fildes = static_cast<std::uint32_t>(file);
    request.aio_buf = reinterpret_cast<std::uintptr_t>(operation.memory);
    request.aio_nbytes = static_cast<std::uint64_t>(operation.bytes);
    request.aio_offset = operation.offset;
    iocb* list = &request;
    if (context_ != 0 && syscall(SYS_io_submit, context_, 1L, &list) == 1) {
      is_in_flight_[slot] = true;
      return std::nullopt;
    }
    const ssize_t moved = uninterrupted([&] { return move(file, operation); });
    return completion(slot, moved < 0 ? -errno : moved);
  }

  Completion finish() noexcept override {
    io_event event{};
    const auto wait = [&] { return syscall(SYS_io_getevents, context_, 1L, 1L, &event, nullptr); };
    while (context_ != 0) {
      const auto count = uninterrupted(wait);
      if (count == 1) return retire(event.data, event.res);
      if (count < 0) {
        lost_because_ = errno;
        destroy();
      }
    }
    const auto lost = std::ranges::find(is_in_flight_, true);
    return retire(static_cast<size_t>(lost - is_in_flight_.begin()), -lost_because_);
  }

 private:
  Completion retire(size_t slot, std::int64_t result) {
    is_in_flight_[slot] = false;
    return completion(slot, result);
  }

  // Returns once the kernel has let go of every buffer.
  void destroy() {
    if (context_ != 0) syscall(SYS_io_destroy, std::exchange(context_, 0));
  }

  aio_context_t context_ = 0;
  std::vector<bool> is_in_flight_;
  int lost_because_ = 0;
};

}  // namespace

void File::open(const void* path, Handle lent, bool for_writing) {
  std::array<char, 40> link{};
  if (lent != kNoHandle) {
    const int mode = checked([&] { return fcntl(descriptor(lent), F_GETFL); }) & O_ACCMODE;
    if (mode == (for_writing ? O_RDONLY : O_WRONLY)) throw SystemError(EBADF);
    static_cast<void>(std::snprintf(link.data(), link.size(), "/proc/self/fd/%ld", lent));
    path = link.data();
  }
  const auto open_with = [&](int flags) {
    const int access = for_writing ? O_WRONLY | O_CREAT : O_RDONLY;
    return ::open(static_cast<const char*>(path), access | O_CLOEXEC | flags, S_IRUSR | S_IWUSR);
  };
  buffered_ = checked([&] { return open_with(O_NONBLOCK); });  // A pipe would wait for its peer.
  const struct stat status = status_of(buffered_);
  id_ = {status.st_dev, status.st_ino};
  if (S_ISREG(status.st_mode) || S_ISBLK(status.st_mode)) {
    direct_ = uninterrupted([&] { return open_with(O_DIRECT); });
  }
  if (direct_ != kNoHandle) unit_ = sysconf(_SC_PAGESIZE);
}

std::int32_t File::close() noexcept {
  std::int32_t error = 0;
  for (Handle* each : {&direct_, &buffered_}) {
    const Handle handle = std::exchange(*each, kNoHandle);
    if (handle != kNoHandle && ::close(descriptor(handle)) < 0 && errno != EINTR) error = errno;
  }
  return error;
}

std::optional<std::int64_t> File::size() const {
  const struct stat status = status_of(buffered_);
  return S_ISREG(status.st_mode) ? std::optional(status.st_size) : std::nullopt;
}

void File::cut_to(std::int64_t size) const {
  checked([&] { return ftruncate(descriptor(buffered_), size); });
}

// NOLINTNEXTLINE(readability-convert-member-functions-to-static)
std::optional<std::int64_t> File::valid_length() const { return std::nullopt; }

// Allocating first lets the writes overlap: ext4 runs those past a file's end one at a time.
void File::reserve(std::int64_t offset, std::int64_t bytes) const {
  const auto allocate = [&] { return fallocate(descriptor(buffered_), 0, offset, bytes); };
  if (uninterrupted(allocate) < 0 && (errno == ENOSPC || errno == EDQUOT || errno == EFBIG)) {
    throw SystemError(errno);
  }
}

std::int64_t File::move_buffered(const Operation& operation) const {
  return checked([&] { return move(buffered_, operation); });
}

std::unique_ptr<DirectQueue> DirectQueue::create(size_t depth) {
  return std::make_unique<KernelQueue>(depth);
}

}  // namespace dw::platform
#endif
