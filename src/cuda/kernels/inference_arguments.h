// The argument structs and tile sizes that the inference kernels and their launchers share.
#pragma once

#include "core/sizes.h"
#include "math/attention.h"
#include "math/matmul.h"

namespace dw::cuda {

// A matmul block reads kWeightRows rows of weights, for one row of input or for kBatchRows.
constexpr int kWeightRows = 8;
constexpr int kBatchRows = 4;

// Returns the outputs that one block computes. A gated matmul needs two rows of weights for each.
DW_INLINE int columns_per_block(const Matmul& job) {
  return job.linear.outputs == 0 ? kWeightRows : kWeightRows / 2;
}

// The argument of the store_words kernel: a piece of host memory, and its place on the GPU.
struct Words {
  static constexpr int64_t kMost = 508;

  uint64_t* destination;
  int64_t count;
  uint64_t words[kMost];  // NOLINT(*-avoid-c-arrays)
};

// The argument of the attend_heads kernel.
struct AttentionLaunch {
  Attention attention;
  Tokens tokens;
  KvCache cache;
  // In a CUDA graph these replace the two above, which change from run to run.
  const Tokens* stored_tokens;
  const KvCache* stored_cache;
};

}  // namespace dw::cuda
