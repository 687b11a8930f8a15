// The CPU back end for matmuls.
#pragma once

#include "cpu/kernels/matmul.h"
#include "cpu/matmul_input.h"
#include "platform/threads.h"

namespace dw::cpu {

// The matmul kernels of one instruction set.
class Multiplier {
 public:
  // `model_type` is that of the caller's activations. Only if it is bfloat16 may inputs become so.
  Multiplier(const dw_executor& executor, Dtype model_type);

  [[nodiscard]] MatmulInput input_of(const Matmul& job) const;

  // Takes this thread's part in a job whose matrices have one format.
  void run(const Matmul& job, platform::Team& team, float* scratch) const;

  // Fills one pass's rows of the input, in the form that their method reads.
  void prepare(const MatmulInput& input, const Weights& weights, InputRows& rows,
               platform::Team& team) const;

 private:
  [[nodiscard]] Method method_for(const Matmul& job) const;

  void (*map_rows_)(const Rowwise&, int64_t, int64_t);
  void (*encode_row_)(const Weights&, const InputRows&, int64_t, const float*);
  void (*matmul_columns_)(const Matmul&, const InputRows&, int64_t, int64_t);
  Extensions extensions_;
  Dtype model_type_;
};

void matmul(const Matmul& job, const dw_executor& executor);
void transposed_matmul(const TransposedMatmul& job, const dw_executor& executor);
void expand_matrix(const Expansion& job, const dw_executor& executor);

}  // namespace dw::cpu
