// The CUDA kernel of FusedLion.
#include "cuda/kernels/optimizer.h"
#include "math/lion.h"

namespace dw::cuda {

DW_KERNEL(lion_update, Tensors<Lion>) {
  update(arguments.rule, this_blocks_chunk(arguments).operands);
}

}  // namespace dw::cuda
