// The CPU kernels for integer quantization and dequantization.
#include "cpu/kernels/formats.h"
#include "cpu/kernels/quantizers.h"

namespace dw::cpu {
namespace {

using Levels = std::array<float, kBlockSize>;

DW_INLINE int64_t count_of(Whole /*span*/) { return kBlockSize; }
DW_INLINE int64_t count_of(Partial span) { return span.count; }

// Returns the minimum and maximum of `size` values.
DW_INLINE Extent<float> extent_of(Values values, int64_t size) {
  const AnyFormat format{values.type};
  auto lanes = Extent<Floats>::of(Floats(values.at(0)));
  int64_t index = 0;
  for (; index + kBlockSize <= size; index += kBlockSize) {
    prefetch_ahead(format, values.data, index);
    const Block block = Whole{}.load(format, values.data, index);
    const auto each = per_vector([&](size_t i) { return Extent<Floats>::of(block[i]); });
    lanes = lanes.with(each[0].with(each[1]).with(each[2].with(each[3])));
  }
  Extent<float> extent{.low = xsimd::reduce_min(lanes.low), .high = xsimd::reduce_max(lanes.high)};
  for (; index < size; ++index) extent = extent.with(Extent<float>::of(values.at(index)));
  return extent;
}

DW_INLINE void store_levels(const IntegerGroups& output, int64_t first, int64_t count,
                            const Levels& levels) {
  std::array<uint8_t, kBlockSize> bytes{};
  if (output.bits == 8) {
    for (size_t i = 0; i < levels.size(); ++i) bytes[i] = byte_of(levels[i]);
    std::memcpy(output.codes + first, bytes.data(), static_cast<size_t>(count));
  } else {
    for (size_t i = 0; i < levels.size(); i += 2) bytes[i / 2] = byte_of(levels[i], levels[i + 1]);
    std::memcpy(output.codes + (first / 2), bytes.data(), static_cast<size_t>(count / 2));
  }
}

DW_INLINE Block load_levels(const IntegerGroups& input, int64_t first, int64_t count) {
  std::array<uint8_t, kBlockSize> bytes{};
  Levels levels{};
  if (input.bits == 8) {
    std::memcpy(bytes.data(), input.codes + first, static_cast<size_t>(count));
    for (size_t i = 0; i < levels.size(); ++i) levels[i] = input.level_of(bytes[i]);
  } else {
    std::memcpy(bytes.data(), input.codes + (first / 2), static_cast<size_t>(count / 2));
    for (size_t i = 0; i < levels.size(); i += 2) {
      levels[i] = input.level_of(bytes[i / 2] >> 4);
      levels[i + 1] = input.level_of(bytes[i / 2]);
    }
  }
  return __builtin_bit_cast(Block, levels);
}

DW_FLATTEN void quantize_group(const Quantizing job, int64_t group) {
  const int64_t size = job.output.group_size;
  const Values values = job.values.from(group * size);
  const AnyFormat format{values.type};
  const Grid grid = job.grid_for(extent_of(values, size));
  if (!job.is_in_place()) job.output.store(group, grid);
  const uint32_t key = job.rounding.key_of(group);
  for_each_block(size, [&](int64_t index, auto span) {
    const Block block = span.load(format, values.data, index);
    const Block levels = per_vector([&](size_t i) {
      return grid.level(block[i], job.rounding.offset(key, columns_of(index, i)));
    });
    if (job.is_in_place()) {
      span.store(format, values.data, index,
                 per_vector([&](size_t i) { return grid.value(levels[i]); }));
    } else {
      store_levels(job.output, (group * size) + index, count_of(span),
                   __builtin_bit_cast(Levels, levels));
    }
  });
}

DW_FLATTEN void dequantize_group(const Dequantizing job, int64_t group) {
  const int64_t size = job.input.group_size;
  const int64_t groups = job.groups();
  for_each_block(size, [&](int64_t index, auto span) {
    Block sums = zero_block();
    for (int64_t source = group; source < job.input.groups; source += groups) {
      const Grid grid = job.input.grid_of(source);
      const Block levels = load_levels(job.input, (source * size) + index, count_of(span));
      sums = per_vector([&](size_t i) { return sums[i] + grid.value(levels[i]); });
    }
    span.store(AnyFormat{job.output.type}, job.output.data, (group * size) + index, sums);
  });
}

}  // namespace

template <>
void quantize_groups<kThisIsa>(const Quantizing& job, int64_t first, int64_t last) {
  for (int64_t group = first; group < last; ++group) quantize_group(job, group);
}

template <>
void dequantize_groups<kThisIsa>(const Dequantizing& job, int64_t first, int64_t last) {
  for (int64_t group = first; group < last; ++group) dequantize_group(job, group);
}

}  // namespace dw::cpu
