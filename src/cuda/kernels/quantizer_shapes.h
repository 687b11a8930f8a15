// How much of a job one block takes, which kernels and their launchers must agree on.
#pragma once

#include "cuda/kernels/shape.h"
#include "math/minifloat.h"

namespace dw::cuda {

// Loads that a thread starts before it waits for one.
constexpr int kInFlight = 4;

constexpr int kGroupsPerBlock = kThreads / kWarpSize;  // a warp for each, and so for outputs
constexpr int kValuesPerBlock = kThreads * kQuad * kInFlight;
constexpr int kPackedRows = 4;

// One sector of each row of weights, so that a small matrix still makes many blocks.
constexpr int kTransposedOutputs = 32;

}  // namespace dw::cuda
