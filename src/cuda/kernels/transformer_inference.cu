// The CUDA kernels for decoding: matmul, attention, and the store that precedes a graph replay.
#include "cuda/kernels/attention.h"
#include "cuda/kernels/matmul.h"

namespace dw::cuda {

DW_KERNEL(matmul_row, Matmul) { matmul<1>(arguments); }

DW_KERNEL(matmul_rows, Matmul) { matmul<kBatchRows>(arguments); }

DW_KERNEL(attend_heads, AttentionLaunch) { attend(arguments); }

// Writes what a CUDA graph will read to GPU memory. It is a kernel because arguments are copied as
// a launch is queued, where a copy from the host might wait for the GPU.
DW_KERNEL(store_words, Words) {
  for (int index = this_thread(); index < arguments.count; index += kThreads) {
    arguments.destination[index] = arguments.words[index];
  }
}

}  // namespace dw::cuda
