// The arguments of the vectorized row-wise kernels, which their launchers fill.
#pragma once

#include "cuda/kernels/octet_shape.h"
#include "math/backward.h"
#include "math/rowwise.h"

namespace dw::cuda {

constexpr int kRoles = 4;

// A View whose rows are aligned. Its strides count 16-byte accesses, in 32 bits, since finding a
// row would otherwise take more instructions than reading a thread's share of it.
struct AlignedView {
  char* data;
  uint32_t outer;
  uint32_t middle;
  uint32_t inner;
  Dtype type;
  bool is_alternate;  // It has every other value, and those between are readable.

  [[nodiscard]] DW_INLINE char* row(RowIndex at) const {
    const uint32_t accesses = (static_cast<uint32_t>(at.outer) * outer) +
                              (static_cast<uint32_t>(at.middle) * middle) +
                              (static_cast<uint32_t>(at.inner) * inner);
    return data + (uint64_t{accesses} * kAccessBytes);
  }
};

struct AlignedTerm {
  AlignedView view;
  float factor;
};

struct RowwiseLaunch {
  Rowwise job;  // The views below stand for its own.
  AlignedView output;
  AlignedView input_sum;
  AlignedTerm terms[kMaxTerms];    // NOLINT(*-avoid-c-arrays): sorted by role
  int32_t first_term[kRoles + 1];  // NOLINT(*-avoid-c-arrays): of each role
  int32_t team_size_log2;
};

struct BackwardLaunch {
  Backward call;
  int32_t team_size_log2;
  int32_t tiles;  // the blocks that divide one task's columns
};

// The octets that a thread holds in the backward pass of a norm or softmax. With more, the partial
// sums would outgrow shared memory.
constexpr int kBackwardOctets = 2;

}  // namespace dw::cuda
