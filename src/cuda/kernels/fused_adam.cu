// The CUDA kernel of FusedAdam.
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
    update(arguments.rule, at);
  }
}

}  // namespace dw::cuda
