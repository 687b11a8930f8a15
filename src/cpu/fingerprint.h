// A hash of memory, by which the engine notices that weights have changed.
#pragma once

#include <cstdint>

#include "deepwheel.h"

namespace dw::cpu {

uint64_t fingerprint(const char* data, int64_t bytes, const dw_executor& executor);

}  // namespace dw::cpu
