#include "memory.h"

#include "emulator.h"

#ifdef _WIN32
// The stand-in CUDA runtime is for Linux, so nothing allocates device memory here.
emulator::KernelAccess::KernelAccess(const void* /*arguments*/, size_t /*bytes*/) {}
emulator::KernelAccess::~KernelAccess() {}  // NOLINT(modernize-use-equals-default)
bool emulator::KernelAccess::has_strayed() { return false; }
#else
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdint>
#include <map>
#include <mutex>

#include "fiber.h"

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's and the compiler's names.
extern "C" __attribute__((visibility("hidden"))) const char __ehdr_start[], _end[];

namespace emulator {
namespace {

constexpr size_t kArenaBytes = size_t{1} << 40;  // Addresses are never used twice.
constexpr size_t kPageBytes = 4096;

size_t distance(const void* from, const void* to) {
  return reinterpret_cast<std::uintptr_t>(to) - reinterpret_cast<std::uintptr_t>(from);
}

struct Range {
  const char* start;
  size_t bytes;

  [[nodiscard]] bool holds(const void* address) const { return distance(start, address) < bytes; }
};

// One sparse file, mapped twice: where device pointers point, and where the host can reach it.
char* device_view = nullptr;
char* host_view = nullptr;
size_t used_bytes = 0;
std::mutex mutex;  // A running kernel holds it.

// Of the running kernel
Range open_memory{};
Range kernel_arguments{};
bool strayed = false;

std::map<const void*, size_t>& allocations() {
  static auto* const sizes = new std::map<const void*, size_t>;  // torch frees tensors at exit.
  return *sizes;
}

bool map_arena() {
  const auto file = static_cast<int>(syscall(SYS_memfd_create, "device memory", 0));
  if (file < 0) return false;
  const auto map = [&](int protection) {
    return mmap(nullptr, kArenaBytes, protection, MAP_SHARED | MAP_NORESERVE, file, 0);
  };
  const bool has_size = ftruncate(file, kArenaBytes) == 0;
  void* const device = map(PROT_NONE);
  void* const host = map(PROT_READ | PROT_WRITE);
  close(file);
  if (!has_size || device == MAP_FAILED || host == MAP_FAILED) return false;
  device_view = static_cast<char*>(device);
  host_view = static_cast<char*>(host);
  return true;
}

inline void check_access(const void* address) {
  if (open_memory.holds(address) || kernel_arguments.holds(address)) return;
  // A thread's locals are on its fiber's stack, and shared memory is this library's static data.
  const Range stack{.start = static_cast<char*>(__builtin_frame_address(0)), .bytes = kStackBytes};
  const Range library{.start = __ehdr_start, .bytes = distance(__ehdr_start, _end)};
  if (!stack.holds(address) && !library.holds(address)) strayed = true;
}

}  // namespace

KernelAccess::KernelAccess(const void* arguments, size_t bytes) {
  mutex.lock();
  strayed = false;
  kernel_arguments = {.start = static_cast<const char*>(arguments), .bytes = bytes};
  open_memory = {.start = device_view, .bytes = device_view == nullptr ? SIZE_MAX : used_bytes};
  if (device_view != nullptr) mprotect(device_view, used_bytes, PROT_READ | PROT_WRITE);
}

KernelAccess::~KernelAccess() {
  if (device_view != nullptr) mprotect(device_view, used_bytes, PROT_NONE);
  mutex.unlock();
}

bool KernelAccess::has_strayed() { return strayed; }

}  // namespace emulator

// The compiler calls these before each load and store of a kernel; see tools/native.py.
#define CHECK_ACCESSES_OF(bytes)                                                      \
  extern "C" __attribute__((visibility("hidden"))) void __sanitizer_cov_load##bytes(  \
      const void* address) {                                                          \
    emulator::check_access(address);                                                  \
  }                                                                                   \
  extern "C" __attribute__((visibility("hidden"))) void __sanitizer_cov_store##bytes( \
      const void* address) {                                                          \
    emulator::check_access(address);                                                  \
  }
CHECK_ACCESSES_OF(1)
CHECK_ACCESSES_OF(2)
CHECK_ACCESSES_OF(4)
CHECK_ACCESSES_OF(8)
CHECK_ACCESSES_OF(16)
// NOLINTEND(bugprone-reserved-identifier)

void* emulator_allocate(size_t bytes) {
  using namespace emulator;
  const std::scoped_lock lock(mutex);
  if (bytes >= kArenaBytes - used_bytes || (device_view == nullptr && !map_arena())) return nullptr;
  char* const start = device_view + used_bytes;
  used_bytes += allocations()[start] = ((bytes / kPageBytes) + 1) * kPageBytes;
  return start;
}

void emulator_free(void* start) {
  const std::scoped_lock lock(emulator::mutex);
  if (const auto found = emulator::allocations().extract(start)) {
    madvise(emulator_host_view(start), found.mapped(), MADV_REMOVE);
  }
}

void* emulator_host_view(const void* address) {
  using namespace emulator;
  const Range arena{.start = device_view, .bytes = device_view == nullptr ? 0 : kArenaBytes};
  if (!arena.holds(address)) return const_cast<void*>(address);
  return host_view + distance(device_view, address);
}
#endif
