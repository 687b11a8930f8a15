#pragma once

#include "cpu/isa.h"
#include "math/attention.h"

namespace dw::cpu {

// For one query, once the cache holds the new tokens.
template <Isa kIsa>
void attend_query(const Attention& attention, const Tokens& tokens, const KvCache& cache,
                  RowIndex at);

}  // namespace dw::cpu
