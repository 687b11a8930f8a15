// Computes zlib's CRC-32, and can copy the bytes in the same pass.
#pragma once

#include <cstdint>

#include "deepwheel_io.h"

namespace dw::cpu {

// Whether the processor has instructions for it. Without them, crc32() uses lookup tables.
bool has_fast_crc32();

// Runs on the calling thread. The executor only limits the instruction set.
std::uint32_t crc32(const dw_crc32_job& job, const dw_executor& executor);

}  // namespace dw::cpu
