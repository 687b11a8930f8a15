// The interface of the CPU attention kernel.
#pragma once

#include "cpu/isa.h"
#include "math/attention.h"

namespace dw::cpu {

// Computes attention for one query. The KV cache must already hold the new tokens.
template <Isa kIsa>
void attend_query(const Attention& attention, const Tokens& tokens, const KvCache& cache,
                  RowIndex at);

}  // namespace dw::cpu
