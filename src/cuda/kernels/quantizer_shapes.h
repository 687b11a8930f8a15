// The FP quantizer's work per block, which its kernels and their launchers must agree on.
#pragma once

#include "cuda/kernels/shape.h"
#include "math/minifloat.h"

namespace dw::cuda {

// The number of loads that a thread starts before it waits for one.
constexpr int kInFlight = 4;

constexpr int kGroupsPerBlock = kThreads / kWarpSize;          // one warp per group
constexpr int kValuesPerBlock = kThreads * kQuad * kInFlight;  // when unpacking
constexpr int kTransposedRows = 4;  // input rows per block of a transposed matmul

// The outputs per block of a transposed matmul. That is one memory sector of each row of weights,
// so that a small matrix still makes many blocks.
constexpr int kTransposedOutputs = 32;

}  // namespace dw::cuda
