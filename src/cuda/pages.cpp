#include "cuda/pages.h"

#include "cuda/driver.h"
#include "cuda/gpu.h"

namespace dw::cuda {

void register_pages(const dw_pages& pages, int ordinal) {
  constexpr unsigned kPortable = 1;
  const CurrentContext current(primary_context(find_gpu(ordinal)));
  driver().check(driver().register_host(pages.start, static_cast<size_t>(pages.bytes), kPortable),
                 "pin host memory");
}

void unregister_pages(const dw_pages& pages, int ordinal) {
  const CurrentContext current(primary_context(find_gpu(ordinal)));
  driver().check(driver().synchronize(), "wait for copies that use pinned memory");
  driver().check(driver().unregister_host(pages.start), "unpin host memory");
}

}  // namespace dw::cuda
