#pragma once

#include <span>

#include "deepwheel.h"
#include "math/lamb.h"
#include "math/update.h"

namespace dw::cuda {

// Defined for Adam and Lion.
template <class Rule>
void update(std::span<const Update<Rule>> updates, const dw_executor& executor);

// `trust` and `workspace` are on the GPU.
void update(std::span<const Update<Lamb>> updates, float* trust, void* workspace,
            const dw_executor& executor);

// What LAMB needs for a tensor of that size.
int64_t workspace_bytes(int64_t size);

}  // namespace dw::cuda
