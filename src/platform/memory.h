#pragma once

#include <cstdint>

namespace dw::platform {

// A hint, for memory that is about to be filled. If it is fresh, the faults of small pages would
// take several times as long as the filling.
void prefer_huge_pages(char* start, std::int64_t bytes);

// Zeroed pages that nothing else shares, aligned for any File::unit(). Null if there are none.
char* allocate_pages(std::int64_t bytes);
void free_pages(char* start, std::int64_t bytes);

// Keeps pages in RAM. Returns the system's code, or 0.
std::int32_t lock_pages(char* start, std::int64_t bytes);
void unlock_pages(char* start, std::int64_t bytes);

}  // namespace dw::platform
