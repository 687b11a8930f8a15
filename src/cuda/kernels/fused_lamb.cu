// The CUDA kernels of FusedLamb. A step is three launches with no atomics, so the sums come out the
// same on every run.
#include "core/sizes.h"
#include "cuda/kernels/optimizer.h"
#include "math/lamb.h"

namespace dw::cuda {

// Sums the squares of the parameter and of its update direction over each chunk.
DW_KERNEL(lamb_measure, Tensors<Lamb>) {
  const Lamb rule = arguments.rule;
  const Operands at = this_blocks_chunk(arguments).operands;
  BlockNorms sums{};
  for_each_index(at, [&](auto width, int64_t index) {
    auto values = load<Lamb, decltype(width)>(at, index);
    for (Element<float>& element : values.lanes) {
      const float direction = rule.direction(element.param, rule.advance(element));
      sums.param = fma(element.param, element.param, sums.param);
      sums.direction = fma(direction, direction, sums.direction);
    }
  });
  sums = {.param = block_sum(sums.param), .direction = block_sum(sums.direction)};
  if (threadIdx.x == 0) arguments.norms[blockIdx.x] = sums;
}

// Adds up the chunks' sums into a trust ratio, with one block for each tensor.
DW_KERNEL(lamb_trust, Tensors<Lamb>) {
  const Slot slot = arguments.slots[blockIdx.x];
  const int64_t blocks = divide_up(slot.operands.size, kChunkSize);
  LambNorms sums{};
  for (int64_t block = threadIdx.x; block < blocks; block += kThreads) {
    sums.param += arguments.norms[slot.first_block + block].param;
    sums.direction += arguments.norms[slot.first_block + block].direction;
  }
  sums = {.param = block_sum(sums.param), .direction = block_sum(sums.direction)};
  if (threadIdx.x == 0) arguments.trust[slot.index] = arguments.rule.trust(sums);
}

// Updates the parameters and moments, with each tensor's trust ratio.
DW_KERNEL(lamb_update, Tensors<Lamb>) {
  const Chunk chunk = this_blocks_chunk(arguments);
  update(arguments.rule.trusting(arguments.trust[chunk.index]), chunk.operands);
}

}  // namespace dw::cuda
