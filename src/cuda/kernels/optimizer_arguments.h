// The argument of every optimizer kernel. NVRTC and each host compiler must lay it out alike, so
// all of them check the sizes here.
#pragma once

#include "cuda/kernels/shape.h"
#include "math/update.h"

namespace dw::cuda {

// The number of values that one block of threads takes. Larger chunks leave the GPU partly idle for
// longer at the end of a launch.
constexpr int64_t kChunkSize = 4096;

// The most tensors in one launch, whose argument must fit kMaxArgumentBytes.
constexpr int kSlots = 55;

// One tensor of a launch.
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

// The tensors of one launch, and the rule that they share.
template <class Rule>
struct Tensors {
  Slot slots[kSlots];  // NOLINT(*-avoid-c-arrays)
  BlockNorms* norms;   // LAMB: one for each block
  float* trust;        // LAMB: one for each parameter
  int32_t count;
  Rule rule;
};

static_assert(sizeof(Operands) == 64 && sizeof(Slot) == 72);

}  // namespace dw::cuda
