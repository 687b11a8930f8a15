// The argument structs that attention and store_words share with their launchers.
#pragma once

#include "math/attention.h"

namespace dw::cuda {

// The argument of the store_words kernel: a piece of host memory, and its place on the GPU.
struct Words {
  static constexpr int64_t kMost = 508;

  uint64_t* destination;
  int64_t count;
  uint64_t words[kMost];  // NOLINT(*-avoid-c-arrays)
};

// Where blocks that split one query's positions leave their results.
struct Parts {
  static constexpr int kMostOfAQuery = 32;
  static constexpr int kMostInAll = 256;

  int32_t count;       // for each query
  uint32_t* arrivals;  // for each query, how many blocks are done. It is 0 between kernels.
  float* results;      // for each block: its maximum, its sum and its context

  DW_INLINE static constexpr int64_t floats_of_each(int head_size) { return head_size + 2; }
};

// The argument of the attend_heads kernel.
struct AttentionLaunch {
  static constexpr bool kStartsEarly = true;

  Attention attention;
  Tokens tokens;
  KvCache cache;
  Parts parts;
  // In a CUDA graph these replace the tokens and the cache, which change from run to run.
  const Tokens* stored_tokens;
  const KvCache* stored_cache;
};

}  // namespace dw::cuda
