// Intercepts libc by symbol interposition: a program's symbols come first for its libraries too.
#ifndef _WIN32
#include <dlfcn.h>
#include <fcntl.h>
#include <linux/aio_abi.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include <array>
#include <atomic>
#include <cerrno>

#include "layer.h"

// A sanitizer's runtime calls these before it has started. Those builds hold the engine itself.
#if defined(__SANITIZE_THREAD__) || defined(__SANITIZE_ADDRESS__)
#define VISIBILITY "hidden"
#else
#define VISIBILITY "default"
#endif

#define HOOK(result, name, parameters)                                                \
  __attribute__((visibility(VISIBILITY))) result hooked_##name parameters asm(#name); \
  result hooked_##name parameters

// A static with a guard could call syscall() while it is being looked up.
#define REAL(name)                                      \
  ([] {                                                 \
    static constinit std::atomic<void*> found{};        \
    return real<decltype(hooked_##name)>(found, #name); \
  }())

namespace layer {

const int32_t kIoError = EIO;
const int32_t kDiskFull = ENOSPC;

void install() {}

namespace {

std::array<std::atomic<bool>, 4096> is_direct{};

template <class Function>
Function* real(std::atomic<void*>& found, const char* name) {
  if (found == nullptr) found = dlsym(RTLD_NEXT, name);
  return reinterpret_cast<Function*>(found.load());
}

int failing(int error) {
  errno = error;
  return -1;
}

bool fails(const char* function, Call kind = Call::kInterruptible) {
  const Fault fault = enter(function, kind);
  errno = fault == Fault::kError ? EIO : EINTR;
  return fault != Fault::kNone;
}

template <class Move>
ssize_t move(const char* function, bool is_write, int file, const void* memory, size_t size,
             off_t offset, const Move& real_move) {
  const bool direct = is_direct.at(static_cast<size_t>(file));
  auto bytes = static_cast<int64_t>(size);
  const Fault fault = enter(function, Call::kMove);
  if (fault == Fault::kError || fault == Fault::kInterrupt) {
    return failing(fault == Fault::kError ? EIO : EINTR);
  }
  if (fault == Fault::kShort) bytes = shortened(bytes, direct);
  if (is_write && offset + bytes > settings().disk_bytes) return failing(ENOSPC);
  if (!direct) note_buffered(is_write, bytes, offset);
  if (direct && !start_direct(UINT64_MAX, is_write, memory, bytes, offset)) return failing(EINVAL);
  end_direct(UINT64_MAX);
  return real_move(static_cast<size_t>(bytes));
}

}  // namespace

// NOLINTBEGIN(misc-use-internal-linkage,performance-no-int-to-ptr,bugprone-reserved-identifier)
HOOK(int, open, (const char* path, int flags, mode_t mode)) {
  if (fails("open")) return -1;
  const bool direct = (flags & O_DIRECT) != 0;
  if (direct && settings().refuses_direct_open) return failing(EINVAL);
  int file = REAL(open)(path, flags, mode);
  if (file < 0 && errno == EINVAL) file = REAL(open)(path, flags & ~O_DIRECT, mode);
  if (file < 0) return file;
  is_direct.at(static_cast<size_t>(file)) = direct;
  note_handles(1);
  return file;
}

HOOK(int, close, (int file)) {
  note_handles(-1);
  const int result = REAL(close)(file);  // Linux closes it even when it reports a failure.
  return fails("close") ? -1 : result;
}

HOOK(int, fstat, (int file, void* status)) {
  return fails("fstat") ? -1 : REAL(fstat)(file, status);
}

HOOK(int, __fxstat, (int version, int file, void* status)) {  // fstat, before glibc 2.33
  return fails("fstat") ? -1 : REAL(__fxstat)(version, file, status);
}

HOOK(int, fcntl, (int file, int command, long argument)) {
  return fails("fcntl") ? -1 : REAL(fcntl)(file, command, argument);
}

HOOK(int, ftruncate, (int file, off_t size)) {
  return fails("ftruncate") ? -1 : REAL(ftruncate)(file, size);
}

HOOK(int, fallocate, (int file, int mode, off_t offset, off_t bytes)) {
  if (settings().disk_bytes != INT64_MAX) return failing(EOPNOTSUPP);
  return fails("fallocate") ? -1 : REAL(fallocate)(file, mode, offset, bytes);
}

HOOK(ssize_t, pread, (int file, void* memory, size_t size, off_t offset)) {
  return move("pread", false, file, memory, size, offset,
              [&](size_t bytes) { return REAL(pread)(file, memory, bytes, offset); });
}

HOOK(ssize_t, pwrite, (int file, const void* memory, size_t size, off_t offset)) {
  return move("pwrite", true, file, memory, size, offset,
              [&](size_t bytes) { return REAL(pwrite)(file, memory, bytes, offset); });
}

HOOK(void*, mmap, (void* hint, size_t bytes, int access, int flags, int file, off_t offset)) {
  if (fails("mmap", Call::kPlain)) return MAP_FAILED;
  note_memory(static_cast<int64_t>(bytes));
  return REAL(mmap)(hint, bytes, access, flags, file, offset);
}

HOOK(int, munmap, (void* start, size_t bytes)) {
  note_memory(-static_cast<int64_t>(bytes));
  return REAL(munmap)(start, bytes);
}

HOOK(int, mlock, (const void* start, size_t bytes)) {
  return settings().refuses_lock ? failing(ENOMEM) : REAL(mlock)(start, bytes);
}

HOOK(int, pthread_create, (void* thread, const void* attributes, void* body, void* argument)) {
  if (fails("pthread_create", Call::kPlain)) return EAGAIN;
  return REAL(pthread_create)(thread, attributes, body, argument);
}

HOOK(long, syscall, (long number, long a, long b, long c, long d, long e, long f)) {
  const auto call = [&] { return REAL(syscall)(number, a, b, c, d, e, f); };
  if (number == SYS_io_setup) {
    const long result = settings().lacks_queue || fails("io_setup") ? failing(ENOSYS) : call();
    if (result < 0) note_no_queue();
    return result;
  }
  if (number == SYS_io_submit) {
    if (fails("io_submit")) return -1;
    iocb& request = **reinterpret_cast<iocb**>(c);
    auto bytes = static_cast<int64_t>(request.aio_nbytes);
    const bool is_write = request.aio_lio_opcode == IOCB_CMD_PWRITE;
    if (is_write && request.aio_offset + bytes > settings().disk_bytes) return failing(ENOSPC);
    if (settings().fault == Fault::kShort && enter("io_submit", Call::kMove) == Fault::kShort) {
      bytes = shortened(bytes, true);
      request.aio_nbytes = static_cast<uint64_t>(bytes);
    }
    const auto* memory = reinterpret_cast<void*>(request.aio_buf);
    return start_direct(request.aio_data, is_write, memory, bytes, request.aio_offset)
               ? call()
               : failing(EINVAL);
  }
  if (number != SYS_io_getevents) return call();
  if (fails("io_getevents", Call::kMoveResult)) return -1;
  const long count = call();
  if (count != 1) return count;
  io_event& event = *reinterpret_cast<io_event*>(d);
  end_direct(event.data);
  if (fails("an event", Call::kMoveResult)) event.res = -errno;
  return count;
}
// NOLINTEND(misc-use-internal-linkage,performance-no-int-to-ptr,bugprone-reserved-identifier)

}  // namespace layer
#endif
