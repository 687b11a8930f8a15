// The row-wise operation on a GPU, with one block for each row.
#pragma once

#include "cuda/kernels/device.h"
#include "cuda/kernels/shared_row.h"
#include "math/rowwise.h"

namespace dw::cuda {

DW_INLINE void map_row(const Rowwise& rowwise) {
  const RowIndex at = rowwise.index_of(this_block());
  __shared__ Array<Values, kMaxTerms> starts;
  if (this_thread() < rowwise.term_count) {
    starts[this_thread()] = rowwise.terms[this_thread()].view.row(at);
  }
  __syncthreads();

  const auto sum_at = [&](Role role, int64_t column) {
    float sum = -0.0F;
    for (int32_t i = 0; i < rowwise.term_count; ++i) {
      const Term& term = rowwise.terms[i];
      if (term.role != role) continue;
      sum = fma(starts[i].at(column * term.view.column_stride), term.factor, sum);
    }
    return sum;
  };
  const auto row =
      WholeBlockRow{}(rowwise.width, [&](int64_t column) { return sum_at(Role::kInput, column); });
  const Spread spread = spread_of(row, rowwise.width, rowwise.function, rowwise.eps);
  const uint32_t key = rowwise.dropout.noise.key_of(this_block());
  for (int64_t column = this_thread(); column < rowwise.width; column += kThreads) {
    const float input = row.read(column);
    const float kept = rowwise.dropout.apply(apply(rowwise.function, spread, input), key,
                                             static_cast<uint32_t>(column));
    const float result = rowwise.finish(kept, [&](Role role) { return sum_at(role, column); });
    if (rowwise.input_sum) rowwise.input_sum.row(at).set(column, input);
    rowwise.output.row(at).set(column, result);
  }
}

}  // namespace dw::cuda
