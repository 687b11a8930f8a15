// Converts a CPU matmul's input to normalized float32 rows, a pass at a time.
#include "cpu/matmul_input.h"

#include <algorithm>
#include <memory>
#include <vector>

#include "cpu/inference.h"

namespace dw::cpu {
namespace {

View rows_of(Values values, int64_t stride) {
  return {.values = values, .strides = {0, 0, stride}, .column_stride = 1};
}

// Fills `rows` from the input, as float32 and with the norm applied.
void convert_rows(const MatmulInput& input, const InputRows& rows, const dw_executor& executor) {
  Rowwise rowwise{};
  rowwise.shape = {1, 1, rows.count};
  rowwise.width = input.width;
  rowwise.function = input.norm.function;
  rowwise.eps = input.norm.eps;
  rowwise.output = rows_of({reinterpret_cast<char*>(rows.data), Dtype::kFloat32}, rows.stride);
  rowwise.add({.view = rows_of(input.values.from(rows.first * input.width), input.width),
               .factor = 1,
               .role = Role::kInput});
  if (input.norm.gain)
    rowwise.add({.view = rows_of(input.norm.gain, 0), .factor = 1, .role = Role::kGain});
  if (input.norm.shift)
    rowwise.add({.view = rows_of(input.norm.shift, 0), .factor = 1, .role = Role::kShift});
  map_rows(rowwise, executor);
}

// Returns the rows in each pass. Passes are of equal size, in whole tiles of three rows.
int64_t rows_per_pass(int64_t rows, int64_t floats_per_row) {
  const int64_t most = std::clamp<int64_t>((1 << 16) / floats_per_row, 18, kMatmulRows);
  return rows <= most ? rows : divide_up(rows, 3 * divide_up(rows, most)) * 3;
}

}  // namespace

int64_t grain_for(int64_t values) { return divide_up(8192, std::max<int64_t>(values, 1)); }

void for_each_pass(const MatmulInput& input, const dw_executor& executor,
                   const std::function<void(const InputRows&)>& use) {
  constexpr size_t kLine = 64;
  const int64_t stride = divide_up(input.width, 16) * 16;
  const int64_t per_pass = rows_per_pass(input.rows, stride);
  const auto floats = static_cast<size_t>(stride * per_pass);
  std::vector<float> memory(floats + (kLine / sizeof(float)));
  void* start = memory.data();
  size_t space = memory.size() * sizeof(float);
  auto* const buffer = static_cast<float*>(std::align(kLine, floats * sizeof(float), start, space));

  for (int64_t first = 0; first < input.rows; first += per_pass) {
    const InputRows rows{.data = buffer,
                         .stride = stride,
                         .first = first,
                         .count = std::min(per_pass, input.rows - first)};
    convert_rows(input, rows, executor);
    use(rows);
  }
}

}  // namespace dw::cpu
