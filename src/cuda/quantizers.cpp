// Launches the CUDA kernels of the quantizers.
#include "cuda/quantizers.h"

#include "core/sizes.h"
#include "cuda/gpu.h"
#include "cuda/kernels/quantizer_shapes.h"

namespace dw::cuda {
namespace {

template <class Job>
void launch(const char* kernel, int64_t blocks, const Job& job, const dw_executor& executor) {
  Launcher(executor.gpu, executor.stream).launch(kernel, as_grid(blocks), job);
}

}  // namespace

void run(const Packing& job, const dw_executor& executor) {
  launch("pack_groups", divide_up(job.output.groups, kGroupsPerBlock), job, executor);
}

void run(const Unpacking& job, const dw_executor& executor) {
  launch("unpack_values", job.rows * divide_up(job.width, kValuesPerBlock), job, executor);
}

void run(const Quantizing& job, const dw_executor& executor) {
  launch("quantize_groups", job.output.groups, job, executor);
}

void run(const Dequantizing& job, const dw_executor& executor) {
  launch("dequantize_groups", job.groups(), job, executor);
}

}  // namespace dw::cuda
