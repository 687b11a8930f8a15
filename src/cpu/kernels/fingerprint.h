// The interface of the CPU kernel that hashes memory.
#pragma once

#include <cstdint>

#include "cpu/isa.h"

namespace dw::cpu {

// Returns a hash of the bytes that also depends on `seed`, and on the instruction set.
template <Isa kIsa>
uint64_t fingerprint_chunk(const char* data, int64_t bytes, uint64_t seed);

}  // namespace dw::cpu
