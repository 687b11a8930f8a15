// The argument of every optimizer kernel. NVRTC and each host compiler must lay it out alike, so
// all of them check the sizes here.
#pragma once

#include "cuda/kernels/shape.h"
#include "math/update.h"

namespace dw::cuda {

// The values that one block of threads takes.
constexpr int64_t kChunkSize = 8192;

constexpr int kSlots = 62;

struct Slot {
  Operands operands;
  int32_t first_block;
  int32_t index;  // the parameter's place in the step
};

// One block's sums of squares.
struct BlockNorms {
  float param;
  float direction;
};

template <class Rule>
struct Tensors {
  Slot slots[kSlots];  // NOLINT(*-avoid-c-arrays)
  BlockNorms* norms;   // LAMB: one for each block
  float* trust;        // LAMB: one for each parameter
  int32_t count;
  Rule rule;
};

static_assert(sizeof(Operands) == 56 && sizeof(Slot) == 64);

}  // namespace dw::cuda
