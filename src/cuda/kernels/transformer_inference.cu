// The CUDA kernels for decoding: matmul, attention, and the store that precedes a graph replay.
#include "cuda/kernels/attention.h"
#include "cuda/kernels/matmul.h"

namespace dw::cuda {

DW_KERNEL(matmul_row_float32, MatmulLaunch, 2) {
  matmul<FloatLoader<Dtype::kFloat32>, 1>(arguments);
}
DW_KERNEL(matmul_rows_float32, MatmulLaunch, 2) {
  matmul<FloatLoader<Dtype::kFloat32>, kBatchRows>(arguments);
}
DW_KERNEL(matmul_row_float16, MatmulLaunch, 2) {
  matmul<FloatLoader<Dtype::kFloat16>, 1>(arguments);
}
DW_KERNEL(matmul_rows_float16, MatmulLaunch, 2) {
  matmul<FloatLoader<Dtype::kFloat16>, kBatchRows>(arguments);
}
DW_KERNEL(matmul_row_bfloat16, MatmulLaunch, 2) {
  matmul<FloatLoader<Dtype::kBfloat16>, 1>(arguments);
}
DW_KERNEL(matmul_rows_bfloat16, MatmulLaunch, 2) {
  matmul<FloatLoader<Dtype::kBfloat16>, kBatchRows>(arguments);
}
DW_KERNEL(matmul_row_int8, MatmulLaunch, 2) { matmul<IntegerLoader<8>, 1>(arguments); }
DW_KERNEL(matmul_rows_int8, MatmulLaunch, 2) { matmul<IntegerLoader<8>, kBatchRows>(arguments); }
DW_KERNEL(matmul_row_int4, MatmulLaunch, 2) { matmul<IntegerLoader<4>, 1>(arguments); }
DW_KERNEL(matmul_rows_int4, MatmulLaunch, 2) { matmul<IntegerLoader<4>, kBatchRows>(arguments); }
DW_KERNEL(matmul_any, MatmulLaunch, 1) { matmul<AnyLoader, kBatchRows>(arguments); }

DW_KERNEL(expand_weights, Expansion, 4) { expand(arguments); }

DW_KERNEL(attend_heads, AttentionLaunch, 2) { attend(arguments); }

// Writes what a CUDA graph will read to GPU memory. It is a kernel because arguments are copied as
// a launch is queued, where a copy from the host might wait for the GPU.
DW_KERNEL(store_words, Words) {
  for (int index = this_thread(); index < arguments.count; index += kThreads) {
    arguments.destination[index] = arguments.words[index];
  }
}

}  // namespace dw::cuda
