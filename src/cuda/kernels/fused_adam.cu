// The CUDA kernels of FusedAdam.
#include "cuda/kernels/moment_blocks.h"
#include "cuda/kernels/optimizer.h"
#include "math/adam.h"

namespace dw::cuda {

DW_KERNEL(adam_update, Tensors<Adam>) {
  const Operands at = this_blocks_chunk(arguments).operands;
  if (are_octets_of(Dtype::kBfloat16, at)) {
    update_octets<Dtype::kBfloat16>(arguments.rule, at);
  } else if (are_octets_of(Dtype::kFloat16, at)) {
    update_octets<Dtype::kFloat16>(arguments.rule, at);
  } else {
    update<Adam, false>(arguments.rule, at);
  }
}

// Stochastic rounding needs more registers, so it has a kernel of its own.
DW_KERNEL(adam_update_stochastic, Tensors<Adam>, 3) {
  const Operands at = this_blocks_chunk(arguments).operands;
  if (are_octets_of(Dtype::kBfloat16, at)) {
    update_octets<Dtype::kBfloat16, true>(arguments.rule, at);
  } else {
    update(arguments.rule, at);
  }
}

DW_KERNEL(adam_update_blocks, Tensors<Adam>, 3) {
  update_blocks(arguments.rule, this_blocks_chunk(arguments).operands);
}

}  // namespace dw::cuda
