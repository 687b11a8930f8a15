// The CUDA kernel of FusedAdam.
#include "cuda/kernels/optimizer.h"
#include "math/adam.h"

namespace dw::cuda {

DW_KERNEL(adam_update, Tensors<Adam>) {
  update(arguments.rule, this_blocks_chunk(arguments).operands);
}

}  // namespace dw::cuda
