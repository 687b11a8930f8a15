// The CPU matmul kernel, with its fused bias, activation, gate and residual.
#include "cpu/kernels/matmul.h"

#include "cpu/kernels/dots.h"
#include "cpu/kernels/panels.h"
#include "cpu/kernels/sums.h"
#include "cpu/kernels/wide.h"

namespace dw::cpu {
namespace {

constexpr int64_t kSums = kPanelRows * 64;

using Sums = std::array<float, kSums>;

// Returns the outputs in one piece: as many as Sums has room for, since long streams are fast.
DW_INLINE int64_t columns_for(const InputRows& rows) {
  return kSums / rows.count / kPanelGrain * kPanelGrain;
}

// Fetches a patch of weights a few cache lines at a time, while the one before it is multiplied.
class Prefetcher {
 public:
  DW_INLINE Prefetcher(const Patch& patch, int64_t calls)
      : patch_(patch), rows_per_call_(divide_up(patch.height, calls)) {}

  DW_INLINE void operator()() const {
    const int64_t bytes = patch_.width * bytes_of(patch_.values.type);
    for (const int64_t end = lesser(row_ + rows_per_call_, patch_.height); row_ < end; ++row_) {
      const char* const start = patch_.values.from(row_ * patch_.stride).data;
      for (int64_t offset = 0; offset < bytes; offset += 64) prefetch<kIntoL2>(start, offset);
    }
  }

 private:
  Patch patch_;
  int64_t rows_per_call_;
  mutable int64_t row_ = 0;
};

// Multiplies the input rows by [count, inputs] weights, a panel at a time.
template <bool kInPairs>
DW_FLATTEN void multiply_by_panels(const Patch& weights, const InputRows& rows, FloatRows sums) {
  const int64_t across = divide_up(weights.height, kPanelWidth);
  const int64_t panels = across * divide_up(weights.width, kPanelDepth);
  const auto corner = [&](int64_t index) {
    return std::pair{index % across * kPanelWidth, index / across * kPanelDepth};
  };
  const auto patch = [&](int64_t index) {
    if (index == panels) return Patch{};
    const auto [output, input] = corner(index);
    return Patch{.values = weights.values.from((output * weights.stride) + input),
                 .height = lesser(kPanelWidth, weights.height - output),
                 .width = lesser(kPanelDepth, weights.width - input),
                 .stride = weights.stride};
  };
  Panel panel;  // NOLINT(*-member-init)
  for (int64_t index = 0; index < panels; ++index) {
    const auto [output, input] = corner(index);
    panel.fill_transposed(patch(index));
    const Prefetcher next(patch(index + 1), greater<int64_t>(rows.count / int64_t{kTileHeight}, 1));
    panel.multiply<kInPairs>({rows.data + input, rows.stride}, rows.count, sums.from(output),
                             input != 0, next);
  }
}

void float_sums(const Piece& piece, const InputRows& rows) {
  const int64_t inputs = piece.weights.width;
  const Values weights = piece.weights.values_from(piece.first);
  const FloatRows all_sums{.data = piece.sums, .stride = piece.stride};
  if (rows.method == Method::kPanels) {
    multiply_by_panels<false>(
        {.values = weights, .height = piece.count, .width = inputs, .stride = inputs}, rows,
        all_sums);
    return;
  }
  if constexpr (kThisIsa == Isa::kAvx512) {
    if (rows.method == Method::kPanelsOfPairs) {
      const Patch pairs{.values = {weights.data, Dtype::kFloat32},
                        .height = piece.count,
                        .width = inputs / 2,
                        .stride = inputs / 2};
      multiply_by_panels<true>(pairs, rows, all_sums);
      return;
    }
  }
  dot_all(weights.type, {.rows = {.data = weights.data, .count = piece.count, .width = inputs},
                         .inputs = rows.data,
                         .input_count = rows.count,
                         .input_stride = rows.stride,
                         .sums = piece.sums,
                         .sum_stride = piece.stride});
}

// Computes the dot products of a piece's rows of weights with all input rows.
void find_sums(const Piece& piece, const InputRows& rows) {
  if (piece.weights.is_float()) {
    float_sums(piece, rows);
  } else if (piece.weights.format != Format::kMinifloats) {
    integer_sums(piece, rows);
  } else {
    (is_encoded(rows.method) ? fp8_sums : minifloat_sums)(piece, rows);
  }
}

// Computes and stores `count` of a matrix's outputs, which start at `first_column` of the job's.
void matmul_piece(const Matmul& job, const Matrix& matrix, const InputRows& rows, int64_t first,
                  int64_t count, int64_t first_column) {
  // NOLINTBEGIN(cppcoreguidelines-pro-type-member-init): only what was written is read.
  alignas(64) Sums sums;
  alignas(64) Sums linear;
  // NOLINTEND(cppcoreguidelines-pro-type-member-init)
  const bool is_gated = job.linear.outputs != 0;
  const int64_t stride = columns_for(rows);
  const auto piece = [&](const Matrix& of, Sums& to) {
    return Piece{
        .weights = of.weights, .first = first, .count = count, .sums = to.data(), .stride = stride};
  };
  find_sums(piece(matrix, sums), rows);
  if (is_gated) find_sums(piece(job.linear, linear), rows);

  for (int64_t row = 0; row < rows.count; ++row) {
    for_each_block(count, [&](int64_t column, auto extent) {
      const auto load = [&](Values values) -> Wide {
        return extent.load(AnyFormat{values.type}, values.data, 0);
      };
      const auto finished = [&](const Matrix& weights, const Sums& found) {
        const auto* const start = reinterpret_cast<const char*>(found.data());
        const Wide sum = extent.load(Float32{}, start, (row * stride) + column);
        return weights.plus_bias(sum, first + column, load);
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
void encode_row<kThisIsa>(const Weights& weights, const InputRows& rows, int64_t row,
                          const float* values) {
  if (weights.format == Format::kMinifloats) {
    encode_for_fp8(weights, rows.method, values, rows.row(row));
  } else {
    encode_for_integers(weights, rows.method, values, rows.row(row));
  }
}

template <>
void matmul_columns<kThisIsa>(const Matmul& job, const InputRows& rows, int64_t first,
                              int64_t last) {
  int64_t start = 0;
  for (const Matrix& matrix : job.matrices) {
    const int64_t end = lesser(last, start + matrix.outputs);
    for (int64_t column = greater(first, start); column < end; column += columns_for(rows)) {
      matmul_piece(job, matrix, rows, column - start, lesser(columns_for(rows), end - column),
                   column);
    }
    start += matrix.outputs;
  }
}

}  // namespace dw::cpu
