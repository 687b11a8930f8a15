// Chooses and launches the CUDA matmul kernels.
#include "cuda/matmul.h"

#include <algorithm>

#include "cuda/kernels/quantizer_shapes.h"

namespace dw::cuda {
namespace {

// The kernels of one loader, and the weights that a thread loads at once.
struct Kernels {
  const char* for_row;
  const char* for_rows;
  int columns;
};

constexpr Kernels kForAny{.for_row = "matmul_any", .for_rows = "matmul_any", .columns = 4};

Kernels kernels_of(const Weights& weights) {
  switch (weights.format) {
    case Format::kFloat32: return {"matmul_row_float32", "matmul_rows_float32", 4};
    case Format::kFloat16: return {"matmul_row_float16", "matmul_rows_float16", 8};
    case Format::kBfloat16: return {"matmul_row_bfloat16", "matmul_rows_bfloat16", 8};
    case Format::kInt8: return {"matmul_row_int8", "matmul_rows_int8", 16};
    case Format::kInt4: return {"matmul_row_int4", "matmul_rows_int4", 32};
    case Format::kMinifloats: break;
  }
  const bool is_usual =
      weights.minifloat.is_e4m3() && (weights.width | weights.group_size) % 16 == 0;
  if (is_usual) return {"matmul_row_e4m3", "matmul_rows_e4m3", 16};
  return {"matmul_row_minifloats", "matmul_rows_minifloats", 4};
}

bool is_aligned(const char* address, int64_t bytes) {
  return reinterpret_cast<intptr_t>(address) % bytes == 0;
}

// Whether the loader of its format can take the job.
bool is_aligned(const Matmul& job) {
  const auto has_whole_loads = [](const Matrix& matrix) {
    const Weights& weights = matrix.weights;
    return weights.format == Format::kMinifloats ||
           (is_aligned(weights.codes, 16) && weights.row_bytes() % 16 == 0);
  };
  const auto is_in_quads = [](Values each) {
    return is_aligned(each.data, kQuad * bytes_of(each.type));
  };
  return job.inputs % kQuad == 0 && std::ranges::all_of(job.matrices, has_whole_loads) &&
         has_whole_loads(job.linear) && is_in_quads(job.input) && is_in_quads(job.norm.gain) &&
         is_in_quads(job.norm.shift);
}

}  // namespace

MatmulPlan plan_matmul(const Matmul& job, const Launcher& gpu) {
  const Weights& weights = job.matrices[0].weights;
  const bool is_any = !is_aligned(job);
  const Kernels kernels = is_any ? kForAny : kernels_of(weights);
  const int rows = job.rows == 1 && !is_any ? 1 : kBatchRows;
  const int64_t row_groups = divide_up(job.rows, rows);
  MatmulLaunch launch{.job = job};
  while (int64_t{1} << launch.group_bits < row_groups) ++launch.group_bits;
  const auto tiles = [&] {
    int64_t count = 0;
    for (const Matrix& matrix : job.matrices) {
      count += divide_up(matrix.outputs, launch.outputs_per_tile());
    }
    return count;
  };
  // Every slice needs columns, and the steps in flight must lie in one chunk of the input.
  const int step = kWarpSize * kernels.columns;
  const auto most = std::min<int64_t>(
      {kThreads / kWarpSize, divide_up(job.inputs, step),
       kStagedValues / rows / (steps_in_flight(rows, !is_any && !weights.is_float()) * step)});
  const int64_t enough = gpu.multiprocessors() * 9 / 10;
  while (2 << launch.slice_bits <= most && tiles() * row_groups < enough) ++launch.slice_bits;

  // For one row, no more blocks than run at once, so that each stages its input only once.
  const int64_t at_once = int64_t{gpu.multiprocessors()} * 2;
  launch.tiles = as_grid(tiles());
  const int64_t rounds = rows == 1 ? divide_up(launch.tiles, at_once) : 1;
  launch.tile_stride = as_grid(divide_up(launch.tiles, rounds));
  return {.kernel = rows == 1 ? kernels.for_row : kernels.for_rows,
          .blocks = as_grid(int64_t{launch.tile_stride} << launch.group_bits),
          .arguments = launch};
}

void matmul(const Matmul& job, const dw_executor& executor) {
  const Launcher gpu(executor.gpu, executor.stream);
  const MatmulPlan plan = plan_matmul(job, gpu);
  gpu.launch(plan.kernel, plan.blocks, plan.arguments);
}

void transposed_matmul(const TransposedMatmul& job, const dw_executor& executor) {
  const int64_t blocks =
      divide_up(job.rows, kTransposedRows) * divide_up(job.outputs, kTransposedOutputs);
  Launcher(executor.gpu, executor.stream)
      .launch(job.rows == 1 ? "transposed_matmul_row" : "transposed_matmul_rows", as_grid(blocks),
              job);
}

void expand_matrix(const Expansion& job, const dw_executor& executor) {
  const int64_t blocks = job.outputs * divide_up(job.weights.width, kExpandedPerBlock);
  Launcher(executor.gpu, executor.stream).launch("expand_weights", as_grid(blocks), job);
}

}  // namespace dw::cuda
