// The FP quantizer's CUDA kernels: packing, unpacking, and matmuls with packed weights.
#include "cuda/kernels/matmul.h"
#include "cuda/kernels/transposed_matmul.h"

namespace dw::cuda {
namespace {

// Quantizes one group with one warp. It reads the group twice, for the maximum and then to encode,
// the second time from the cache.
DW_INLINE void pack_group(const Packed& packed, Values input, Rounding rounding, int64_t group) {
  constexpr int kStride = kWarpSize * kQuad;
  const Minifloat format = packed.format;
  const int32_t size = group < packed.groups ? packed.group_size : 0;
  const auto load = [&](int32_t column) {
    return load_floats<FourValues>(input, (group * size) + column);
  };
  uint32_t largest = 0;
  for (int32_t column = this_lane() * kQuad; column < size; column += kInFlight * kStride) {
    Array<Quad, kInFlight> loaded{};
    DW_UNROLL
    for (int i = 0; i < kInFlight; ++i)
      loaded[i] = load(lesser(column + (i * kStride), size - kQuad));
    DW_UNROLL
    for (int i = 0; i < kInFlight * kQuad; ++i) {
      largest = greater(largest, magnitude_bits(loaded[i / kQuad][i % kQuad]));
    }
  }
  largest = warp_reduce(largest, [](uint32_t a, uint32_t b) { return greater(a, b); });
  if (size == 0) return;

  const GroupScale scale = format.scale_for(largest);
  if (this_lane() == 0) {
    store_pieces<uint16_t>(packed.scale_at(group), Lanes<float>::bits(scale.scale), 2);
  }
  const uint32_t key = rounding.key_of(group);
  for (int32_t column = this_lane() * kQuad; column < size; column += kStride) {
    const Quad values = load(column);
    uint64_t codes = 0;
    DW_UNROLL
    for (int i = 0; i < kQuad; ++i) {
      const uint32_t offset = rounding.offset(key, static_cast<uint32_t>(column + i));
      codes |= uint64_t{format.encode(values[i], scale.factor, offset)} << (format.bits() * i);
    }
    store_quad(packed.codes_at({group, column}), codes, format.bits());
  }
}

// Dequantizes this block's piece of one output row: at most kValuesPerBlock values.
DW_INLINE void unpack_piece(const Unpacking& job, const Packed& packed, Dtype type) {
  constexpr int64_t kStride = int64_t{kThreads} * kQuad;
  const auto pieces = static_cast<int>(divide_up(job.width, kValuesPerBlock));
  const int64_t row = this_block() / pieces;
  const int64_t column =
      (int64_t{this_block() % pieces} * kValuesPerBlock) + (int64_t{this_thread()} * kQuad);
  const auto count =
      static_cast<int>(lesser<int64_t>(divide_up(job.width - column, kStride), kInFlight));
  const auto store = [&](int step, const auto& value) {
    FourValues::store(job.output.data, type, (row * job.width) + column + (step * kStride), value);
  };
  const int64_t start = job.start_of(row);
  if (start < 0) {
    for (int step = 0; step < count; ++step) {
      store(step, [](int) { return Lanes<float>::from_bits(kNanBits); });
    }
    return;
  }
  for_each_quad(packed, start + column, kStride, count, [&](int step, const LoadedQuad& quad) {
    const Quad values = quad.values(packed.format);
    store(step, [&](int i) { return values[i] * quad.factor(packed.format); });
  });
}

}  // namespace

DW_KERNEL(pack_groups, Packing) {
  const int64_t group = (int64_t{this_block()} * kGroupsPerBlock) + (this_thread() / kWarpSize);
  const Values input = arguments.input;
  if (arguments.rounding.is_stochastic) {
    pack_group(arguments.output, input, arguments.rounding, group);
    return;
  }
  with_constants(arguments.output, input.type, [&](const Packed& packed, Dtype type) {
    pack_group(packed, {input.data, type}, {}, group);
  });
}

DW_KERNEL(unpack_values, Unpacking) {
  with_constants(arguments.input, arguments.output.type,
                 [&](const Packed& packed, Dtype type) { unpack_piece(arguments, packed, type); });
}

DW_KERNEL(matmul_row_e4m3, MatmulLaunch, 2) { matmul<E4m3Loader, 1>(arguments); }
DW_KERNEL(matmul_rows_e4m3, MatmulLaunch, 2) { matmul<E4m3Loader, kBatchRows>(arguments); }
DW_KERNEL(matmul_row_minifloats, MatmulLaunch, 2) { matmul<MinifloatLoader, 1>(arguments); }
DW_KERNEL(matmul_rows_minifloats, MatmulLaunch, 2) {
  matmul<MinifloatLoader, kBatchRows>(arguments);
}

DW_KERNEL(transposed_matmul_row, TransposedMatmul) { transposed_matmul<1>(arguments); }
DW_KERNEL(transposed_matmul_rows, TransposedMatmul) {
  transposed_matmul<kTransposedRows>(arguments);
}

}  // namespace dw::cuda
