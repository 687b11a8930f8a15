#include "cuda/kernels/attention.h"
#include "cuda/kernels/matmul.h"

namespace dw::cuda {

DW_KERNEL(matmul_row, Matmul) { matmul<1>(arguments); }

DW_KERNEL(matmul_rows, Matmul) { matmul<kBatchRows>(arguments); }

DW_KERNEL(attend_heads, AttentionLaunch) { attend(arguments); }

// Arguments are copied as the launch is queued, where a copy from the host might wait for the GPU.
DW_KERNEL(store_step, StepToStore) {
  static_assert(kMaxLayers <= kThreads);
  const int layer = this_thread();
  if (layer == 0) arguments.destination->tokens = arguments.step.tokens;
  if (layer < kMaxLayers) arguments.destination->caches[layer] = arguments.step.caches[layer];
}

}  // namespace dw::cuda
