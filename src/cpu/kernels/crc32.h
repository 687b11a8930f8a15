#pragma once

#include "cpu/crc32_table.h"
#include "cpu/isa.h"

namespace dw::cpu {

// Consumes all the input, and returns the remainder. It needs instructions beyond its set's:
// Features::wide_crc for AVX2 and AVX-512, and Features::crc for the others.
template <Isa kIsa>
std::uint32_t crc_by_instructions(CrcCursor cursor);

}  // namespace dw::cpu
