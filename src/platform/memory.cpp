#include "platform/memory.h"

#ifdef _WIN32
#include <windows.h>

#include <mutex>
#else
#include <sys/mman.h>

#include <cerrno>
#endif

namespace dw::platform {

#ifdef _WIN32
namespace {

// Grows or shrinks the minimum working set, which must exceed all that a process locks.
bool change_working_set(std::int64_t locked_bytes, int sign) {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  const auto change = static_cast<SIZE_T>(sign * (locked_bytes + (1 << 16)));
  SIZE_T least = 0;
  SIZE_T most = 0;
  return GetProcessWorkingSetSize(GetCurrentProcess(), &least, &most) != 0 &&
         SetProcessWorkingSetSize(GetCurrentProcess(), least + change, most + change) != 0;
}

}  // namespace

// Windows gives large pages only at allocation, and only with a privilege.
void prefer_huge_pages(char* /*start*/, std::int64_t /*bytes*/) {}

char* allocate_pages(std::int64_t bytes) {
  return static_cast<char*>(
      VirtualAlloc(nullptr, static_cast<SIZE_T>(bytes), MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE));
}

void free_pages(char* start, std::int64_t /*bytes*/) { VirtualFree(start, 0, MEM_RELEASE); }

std::int32_t lock_pages(char* start, std::int64_t bytes) {
  if (!change_working_set(bytes, 1)) return static_cast<std::int32_t>(GetLastError());
  if (VirtualLock(start, static_cast<SIZE_T>(bytes)) != 0) return 0;
  const auto error = static_cast<std::int32_t>(GetLastError());
  change_working_set(bytes, -1);
  return error;
}

void unlock_pages(char* start, std::int64_t bytes) {
  VirtualUnlock(start, static_cast<SIZE_T>(bytes));
  change_working_set(bytes, -1);
}
#else
void prefer_huge_pages(char* start, std::int64_t bytes) {
  constexpr std::int64_t kPage = std::int64_t{1} << 21;
  if (bytes < 2 * kPage) return;
  const auto lead = static_cast<std::int64_t>(-reinterpret_cast<std::uintptr_t>(start) % kPage);
  madvise(start + lead, static_cast<size_t>((bytes - lead) / kPage * kPage), MADV_HUGEPAGE);
}

char* allocate_pages(std::int64_t bytes) {
  void* const start = mmap(nullptr, static_cast<size_t>(bytes), PROT_READ | PROT_WRITE,
                           MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) return nullptr;
  prefer_huge_pages(static_cast<char*>(start), bytes);  // A disk then takes a block in one piece.
  return static_cast<char*>(start);
}

void free_pages(char* start, std::int64_t bytes) { munmap(start, static_cast<size_t>(bytes)); }

std::int32_t lock_pages(char* start, std::int64_t bytes) {
  return mlock(start, static_cast<size_t>(bytes)) == 0 ? 0 : errno;
}

void unlock_pages(char* start, std::int64_t bytes) { munlock(start, static_cast<size_t>(bytes)); }
#endif

}  // namespace dw::platform
