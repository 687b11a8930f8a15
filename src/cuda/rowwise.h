// The CUDA back end for row-wise operations and their backward pass.
#pragma once

#include <optional>

#include "cuda/gpu.h"
#include "cuda/kernels/rowwise_arguments.h"
#include "deepwheel.h"

namespace dw::cuda {

struct RowwisePlan {
  const char* kernel;
  int32_t blocks;
  RowwiseLaunch arguments;
};

// Returns the vectorized launch for a job, if its layout allows one.
std::optional<RowwisePlan> vectorized(const Rowwise& job);

// Sends a row-wise job to a Launcher or a Graph.
template <class Target>
void launch_map_rows(Target& target, const Rowwise& job) {
  if (const auto plan = vectorized(job)) {
    target.launch(plan->kernel, plan->blocks, plan->arguments);
  } else {
    target.launch("map_rows", as_grid(job.rows()), job);
  }
}

void map_rows(const Rowwise& job, const dw_executor& executor);
void backward_rows(const Backward& call, const dw_executor& executor);

}  // namespace dw::cuda
