#pragma once

#include <cstdint>

namespace dw::platform {

// A hint, for memory that is about to be filled. If it is fresh, the faults of small pages would
// take several times as long as the filling.
void prefer_huge_pages(char* start, std::int64_t bytes);

}  // namespace dw::platform
