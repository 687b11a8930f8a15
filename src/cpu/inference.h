// The CPU back end for row-wise operations, matmul, attention and decode steps.
#pragma once

#include "deepwheel.h"
#include "math/backward.h"
#include "math/decoder.h"
#include "math/rowwise.h"

namespace dw::cpu {

void map_rows(const Rowwise& rowwise, const dw_executor& executor);
void backward_rows(const Backward& call, const dw_executor& executor);
void matmul(const Matmul& job, const dw_executor& executor);
void attend(const Attention& attention, const Tokens& tokens, const KvCache& cache,
            const dw_executor& executor);
void decode(const Decoding& decoding, const Tokens& tokens, const KvCache* caches,
            const dw_executor& executor);

}  // namespace dw::cpu
