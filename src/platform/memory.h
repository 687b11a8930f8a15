#pragma once

#include <cstdint>

namespace dw::platform {

// Asks for huge pages in memory that is about to be filled. In fresh memory, the faults of small
// pages would take several times as long as the filling.
void prefer_huge_pages(char* start, std::int64_t bytes);

// Returns private zeroed pages, aligned for any File::unit(), or null if memory has run out.
char* allocate_pages(std::int64_t bytes);
void free_pages(char* start, std::int64_t bytes);

// Keeps pages in RAM. Returns the system's code, or 0.
std::int32_t lock_pages(char* start, std::int64_t bytes);
void unlock_pages(char* start, std::int64_t bytes);

}  // namespace dw::platform
