#include "cuda/pages.h"

#include <string>

#include "api/status.h"
#include "platform/memory.h"

namespace {

char* start_of(const dw_pages* pages) { return static_cast<char*>(pages->start); }

}  // namespace

dw_status dw_allocate_pages(dw_pages* pages) {
  return dw::guarded([&] {
    if (pages == nullptr || pages->bytes < 1) dw::refuse("pages is null or empty");
    pages->start = dw::platform::allocate_pages(pages->bytes);
    if (pages->start == nullptr) {
      throw dw::Error(DW_OUT_OF_MEMORY,
                      "There is no memory for a buffer of " + std::to_string(pages->bytes) +
                          " bytes. Lower buffer_size, buffer_count or sub_group_size.");
    }
  });
}

void dw_free_pages(const dw_pages* pages) {
  dw::platform::free_pages(start_of(pages), pages->bytes);
}

int32_t dw_lock_pages(const dw_pages* pages) {
  return dw::platform::lock_pages(start_of(pages), pages->bytes);
}

void dw_unlock_pages(const dw_pages* pages) {
  dw::platform::unlock_pages(start_of(pages), pages->bytes);
}

dw_status dw_register_pages(const dw_pages* pages, int32_t gpu) {
  return dw::guarded([&] { dw::cuda::register_pages(*pages, gpu); });
}

dw_status dw_unregister_pages(const dw_pages* pages, int32_t gpu) {
  return dw::guarded([&] { dw::cuda::unregister_pages(*pages, gpu); });
}
