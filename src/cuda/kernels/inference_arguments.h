// What the inference kernels and their launchers share.
#pragma once

#include "core/sizes.h"
#include "math/attention.h"
#include "math/matmul.h"

namespace dw::cuda {

// A block of a matmul reads so many rows of weights, for one row of input or for kBatchRows.
constexpr int kWeightRows = 8;
constexpr int kBatchRows = 4;

DW_INLINE int columns_per_block(const Matmul& job) {
  return job.linear.outputs == 0 ? kWeightRows : kWeightRows / 2;
}

// All that changes from one step to the next. A graph's kernels read it from the GPU's memory.
struct Step {
  Tokens tokens;
  KvCache caches[kMaxLayers];  // NOLINT(*-avoid-c-arrays)
};

struct StepToStore {
  Step step;
  Step* destination;
};

struct AttentionLaunch {
  Attention attention;
  const Step* stored;  // If not null, this and the layer stand for the tokens and the cache.
  int64_t layer;
  Tokens tokens;
  KvCache cache;
};

}  // namespace dw::cuda
