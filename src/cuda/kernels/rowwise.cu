// The CUDA row-wise kernels, forward and backward. Several ops use them, so every build has them.
#include "cuda/kernels/backward.h"
#include "cuda/kernels/rowwise.h"

namespace dw::cuda {

DW_KERNEL(map_rows, Rowwise) { map_row(arguments); }
DW_KERNEL(map_octets, RowwiseLaunch) { map_octet(arguments); }

// The number in a name is that of the octets that a thread holds.
DW_KERNEL(map_held_rows_1, RowwiseLaunch) { map_held_row<1>(arguments); }
DW_KERNEL(map_held_rows_2, RowwiseLaunch) { map_held_row<2>(arguments); }
DW_KERNEL(map_held_rows_3, RowwiseLaunch) { map_held_row<3>(arguments); }
DW_KERNEL(map_held_rows_4, RowwiseLaunch) { map_held_row<4>(arguments); }

DW_KERNEL(backward_rows, Backward) {
  run_backward_task(arguments, WholeBlock{arguments.width, arguments.type}, this_block());
}

DW_KERNEL(backward_octets, BackwardLaunch) {
  run_backward_tile<1, 1>(arguments, [](const auto& row) { row.run_element_wise(); });
}

DW_KERNEL(backward_held_rows, BackwardLaunch) {
  run_backward_tile<kBackwardOctets, 2>(arguments, [](const auto& row) { row.run_whole_row(); });
}

}  // namespace dw::cuda
