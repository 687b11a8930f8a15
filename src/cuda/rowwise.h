// The CUDA back end for row-wise operations and their backward pass.
#pragma once

#include "cuda/gpu.h"
#include "deepwheel.h"
#include "math/backward.h"
#include "math/rowwise.h"

namespace dw::cuda {

// Sends a row-wise job to a Launcher or a Graph.
template <class Target>
void launch_map_rows(Target& target, const Rowwise& job) {
  target.launch("map_rows", as_grid(job.rows()), job);
}

void map_rows(const Rowwise& job, const dw_executor& executor);
void backward_rows(const Backward& call, const dw_executor& executor);

}  // namespace dw::cuda
