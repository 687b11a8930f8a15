// The CPU matmul kernel for few rows, with its fused bias, activation, gate and residual.
#include "cpu/kernels/matmul.h"

#include "cpu/kernels/dots.h"
#include "cpu/kernels/wide.h"

namespace dw::cpu {
namespace {

constexpr int64_t kSums = kMatmulRows * 64;

using Sums = std::array<float, kSums>;

// Returns the outputs in one piece: as many as Sums has room for, since long streams are fast.
DW_INLINE int64_t columns_for(const InputRows& rows) { return kSums / rows.count / 16 * 16; }

// A range of one matrix's outputs.
struct Piece {
  int64_t first;  // in its matrix
  int64_t count;
};

// Computes the dot products of a piece's rows of weights with all input rows.
void find_sums(const Matrix& matrix, int64_t inputs, const InputRows& rows, Piece piece,
               float* sums) {
  const Values weights = matrix.weights.from(piece.first * inputs);
  dot_all(weights.type, {.rows = {.data = weights.data, .count = piece.count, .width = inputs},
                         .inputs = rows.data,
                         .input_count = rows.count,
                         .input_stride = rows.stride,
                         .sums = sums,
                         .sum_stride = columns_for(rows)});
}

// Computes and stores a piece's outputs, which start at `first_column` of the job's output.
void matmul_piece(const Matmul& job, const Matrix& matrix, const InputRows& rows, Piece piece,
                  int64_t first_column) {
  // NOLINTBEGIN(cppcoreguidelines-pro-type-member-init): only what was written is read.
  Sums sums;
  Sums linear;
  // NOLINTEND(cppcoreguidelines-pro-type-member-init)
  const bool is_gated = job.linear.outputs != 0;
  find_sums(matrix, job.inputs, rows, piece, sums.data());
  if (is_gated) find_sums(job.linear, job.inputs, rows, piece, linear.data());

  for (int64_t row = 0; row < rows.count; ++row) {
    for_each_block(piece.count, [&](int64_t column, auto extent) {
      const auto load = [&](Values values) -> Wide {
        return extent.load(AnyFormat{values.type}, values.data, 0);
      };
      const auto finished = [&](const Matrix& weights, const Sums& found) {
        const auto* const start = reinterpret_cast<const char*>(found.data());
        const Wide sum = extent.load(Float32{}, start, (row * columns_for(rows)) + column);
        return weights.finish(sum, piece.first + column, load);
      };
      Wide value =
          finished(matrix, sums).map([&](Floats x) { return activate(job.activation, x); });
      if (is_gated) value = value * finished(job.linear, linear);
      const int64_t index = job.index_of(rows.first + row, first_column + column);
      extent.store(AnyFormat{job.output.type}, job.output.data, index,
                   job.plus_residual(value, index, load).vectors);
    });
  }
}

}  // namespace

template <>
void matmul_columns<kThisIsa>(const Matmul& job, const InputRows& rows, int64_t first,
                              int64_t last) {
  int64_t start = 0;
  for (const Matrix& matrix : job.matrices) {
    const int64_t end = lesser(last, start + matrix.outputs);
    for (int64_t column = greater(first, start); column < end; column += columns_for(rows)) {
      matmul_piece(job, matrix, rows,
                   {.first = column - start, .count = lesser(columns_for(rows), end - column)},
                   column);
    }
    start += matrix.outputs;
  }
}

}  // namespace dw::cpu
