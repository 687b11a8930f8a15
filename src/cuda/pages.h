#pragma once

#include "deepwheel_io.h"

namespace dw::cuda {

// Lets every GPU copy to and from the pages directly. `ordinal` only lends its context.
void register_pages(const dw_pages& pages, int ordinal);
void unregister_pages(const dw_pages& pages, int ordinal);

}  // namespace dw::cuda
