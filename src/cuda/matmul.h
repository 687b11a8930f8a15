// The CUDA back end for matmuls.
#pragma once

#include "cuda/gpu.h"
#include "cuda/kernels/matmul_arguments.h"
#include "deepwheel.h"

namespace dw::cuda {

struct MatmulPlan {
  const char* kernel;
  int32_t blocks;
  MatmulLaunch arguments;
};

// Chooses the kernel and the grid for a job whose matrices have one format.
MatmulPlan plan_matmul(const Matmul& job, const Launcher& gpu);

void matmul(const Matmul& job, const dw_executor& executor);
void transposed_matmul(const TransposedMatmul& job, const dw_executor& executor);
void expand_matrix(const Expansion& job, const dw_executor& executor);

}  // namespace dw::cuda
