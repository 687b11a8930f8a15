// The CUDA back end for optimizer steps.
#pragma once

#include <span>

#include "deepwheel.h"
#include "math/lamb.h"
#include "math/update.h"

namespace dw::cuda {

// Queues an optimizer step. It is defined for Adam and Lion.
template <class Rule>
void update(std::span<const Update<Rule>> updates, const dw_executor& executor);

// Queues a LAMB step. `trust` and `workspace` are on the GPU.
void update(std::span<const Update<Lamb>> updates, float* trust, void* workspace,
            const dw_executor& executor);

// Returns the workspace that LAMB needs for a tensor of `size` values.
int64_t workspace_bytes(int64_t size);

}  // namespace dw::cuda
