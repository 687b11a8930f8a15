// Pins host memory with the CUDA driver.
#pragma once

#include "deepwheel_io.h"

namespace dw::cuda {

// Registers the pages, so that every GPU can copy them directly. `ordinal` only lends its context.
void register_pages(const dw_pages& pages, int ordinal);
void unregister_pages(const dw_pages& pages, int ordinal);

}  // namespace dw::cuda
