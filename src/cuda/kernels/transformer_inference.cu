// The CUDA kernels for decoding: matmul, attention, and the store that precedes a graph replay.
#include "cuda/kernels/attention.h"
#include "cuda/kernels/matmul.h"

namespace dw::cuda {

DW_KERNEL(matmul_row, Matmul) { matmul<1>(arguments); }

DW_KERNEL(matmul_rows, Matmul) { matmul<kBatchRows>(arguments); }

DW_KERNEL(attend_heads, AttentionLaunch) { attend(arguments); }

// Writes a Step to GPU memory, for a CUDA graph to read. It is a kernel because arguments are
// copied as a launch is queued, where a copy from the host might wait for the GPU.
DW_KERNEL(store_step, StepToStore) {
  static_assert(kMaxLayers <= kThreads);
  const int layer = this_thread();
  if (layer == 0) arguments.destination->tokens = arguments.step.tokens;
  if (layer < kMaxLayers) arguments.destination->caches[layer] = arguments.step.caches[layer];
}

}  // namespace dw::cuda
