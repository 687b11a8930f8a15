// The CUDA kernels for integer quantization and dequantization. A block takes one group.
#include "cuda/kernels/device.h"
#include "math/quantizer.h"

namespace dw::cuda {

DW_KERNEL(quantize_groups, Quantizing) {
  const IntegerGroups& output = arguments.output;
  const int64_t group = this_block();
  const int64_t size = output.group_size;
  const Values values = arguments.values.from(group * size);
  auto extent = Extent<float>::of(values.at(0));
  DW_UNROLL_BY_FOUR
  for (int64_t column = this_thread(); column < size; column += kThreads) {
    extent = extent.with(Extent<float>::of(values.at(column)));
  }
  const Grid grid =
      arguments.grid_for({.low = -block_max(-extent.low), .high = block_max(extent.high)});

  const uint32_t key = arguments.rounding.key_of(group);
  const auto level = [&](int64_t column) {
    return grid.level(values.at(column),
                      arguments.rounding.offset(key, static_cast<uint32_t>(column)));
  };
  if (arguments.is_in_place()) {
    for (int64_t column = this_thread(); column < size; column += kThreads) {
      values.set(column, grid.value(level(column)));
    }
    return;
  }
  if (this_thread() == 0) output.store(group, grid);
  const int64_t bytes = size * output.bits / 8;
  for (int64_t byte = this_thread(); byte < bytes; byte += kThreads) {
    write(
        output.codes + (group * bytes) + byte,
        output.bits == 8 ? byte_of(level(byte)) : byte_of(level(2 * byte), level((2 * byte) + 1)));
  }
}

DW_KERNEL(dequantize_groups, Dequantizing) {
  const IntegerGroups& input = arguments.input;
  const int64_t size = input.group_size;
  const int64_t groups = arguments.groups();
  for (int64_t column = this_thread(); column < size; column += kThreads) {
    float sum = 0;
    for (int64_t source = this_block(); source < input.groups; source += groups) {
      sum += input.grid_of(source).value(input.level_at((source * size) + column));
    }
    arguments.output.set((this_block() * size) + column, sum);
  }
}

}  // namespace dw::cuda
