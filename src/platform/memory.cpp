#include "platform/memory.h"

#ifdef __linux__
#include <sys/mman.h>

void dw::platform::prefer_huge_pages(char* start, std::int64_t bytes) {
  constexpr std::int64_t kPage = std::int64_t{1} << 21;
  if (bytes < 2 * kPage) return;
  const auto lead = static_cast<std::int64_t>(-reinterpret_cast<std::uintptr_t>(start) % kPage);
  madvise(start + lead, static_cast<size_t>((bytes - lead) / kPage * kPage), MADV_HUGEPAGE);
}
#else
// Windows gives large pages only at allocation, and only with a privilege.
void dw::platform::prefer_huge_pages(char* /*start*/, std::int64_t /*bytes*/) {}
#endif
