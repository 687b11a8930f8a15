// Chooses the kernel and the grid for a row-wise operation or its backward pass.
#include "cuda/rowwise.h"

namespace dw::cuda {

void map_rows(const Rowwise& job, const dw_executor& executor) {
  const Launcher gpu(executor.gpu, executor.stream);
  launch_map_rows(gpu, job);
}

void backward_rows(const Backward& call, const dw_executor& executor) {
  Launcher(executor.gpu, executor.stream).launch("backward_rows", as_grid(call.tasks()), call);
}

}  // namespace dw::cuda
