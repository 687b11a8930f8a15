// The entry points for the quantizers and the matmul with packed weights.
#include "cpu/quantizers.h"

#include <algorithm>
#include <array>
#include <string>
#include <utility>

#include "api/arrays.h"
#include "api/counters.h"
#include "api/status.h"
#include "core/sizes.h"
#include "cuda/quantizers.h"

namespace dw {
namespace {

constexpr int64_t kMaxGroupSize = int64_t{1} << 30;

// Runs a quantizer entry point: check(*given) makes the job, which goes to the CPU or the GPU.
template <class Given, class Check>
dw_status run_checked(const Given* given, const dw_executor* executor, const Check& check) {
  return guarded([&] {
    if (given == nullptr || executor == nullptr) refuse("the arguments or the executor are null");
    if (executor->gpu == DW_CPU) {
      cpu::run(check(*given), *executor);
    } else {
      cuda::run(check(*given), *executor);
    }
    ++quantizer_calls;
  });
}

void check_multiple(const char* name, int64_t count, int64_t unit) {
  if (count % unit == 0) return;
  refuse(std::string(name) + " is " + std::to_string(count) + ", but must be a multiple of " +
         std::to_string(unit));
}

char* aligned(const char* name, void* address, int64_t unit) {
  if (address == nullptr) refuse(std::string(name) + " has no memory");
  if (reinterpret_cast<int64_t>(address) % unit != 0) {
    refuse(std::string(name) + " is not aligned to " + std::to_string(unit) + " bytes");
  }
  return static_cast<char*>(address);
}

// Checks an array that must be aligned to four values.
Values in_quads(const char* name, const dw_values& given) {
  const Values values = required_values(name, given);
  aligned(name, values.data, kQuad * bytes_of(values.type));
  return values;
}

Packed checked_packed(const dw_packed& given) {
  using Widths = std::pair<int64_t, int64_t>;
  constexpr std::array<Widths, 5> kFormats{{{2, 1}, {3, 2}, {4, 3}, {5, 2}, {4, 7}}};
  if (std::ranges::count(kFormats, Widths{given.exponent_bits, given.mantissa_bits}) == 0) {
    refuse("the format is none of E2M1, E3M2, E4M3, E5M2 and E4M7");
  }
  const Minifloat format{.exponent_bits = static_cast<int32_t>(given.exponent_bits),
                         .mantissa_bits = static_cast<int32_t>(given.mantissa_bits),
                         .has_zero = given.has_zero != 0};
  check_multiple("group_size", checked_count("group_size", given.group_size, 1, kMaxGroupSize), 8);
  checked_count("groups", given.groups, 1, kMaxSize / given.group_size);
  const int64_t unit = format.bits() == 6 ? 2 : 4;
  const auto stride = [&](const char* name, int64_t bytes, int64_t least) {
    check_multiple(name, checked_count(name, bytes, least, 2 * kMaxSize / given.groups), unit);
    return bytes;
  };
  return {
      .format = format,
      .codes = aligned("codes", given.codes, unit),
      .scales = aligned("scales", given.scales, unit),
      .code_stride = stride("code_stride", given.code_stride, given.group_size * format.bits() / 8),
      .scale_stride = stride("scale_stride", given.scale_stride, 4),
      .groups = given.groups,
      .group_size = static_cast<int32_t>(given.group_size)};
}

Rounding rounding_of(int64_t seed) {
  return {.is_stochastic = seed >= 0, .seed = static_cast<uint32_t>(seed)};
}

Packing checked_packing(const dw_packing& given) {
  return {.input = in_quads("input", given.input),
          .output = checked_packed(given.output),
          .rounding = rounding_of(given.seed)};
}

Unpacking checked_unpacking(const dw_unpacking& given) {
  const Packed input = checked_packed(given.input);
  const int64_t size = input.groups * input.group_size;
  check_multiple("width", checked_count("width", given.width, 1, size), kQuad);
  checked_count("rows", given.rows, 1, given.indexes == nullptr ? 1 : kMaxSize / given.width);
  return {.input = input,
          .output = in_quads("output", given.output),
          .indexes = given.indexes,
          .rows = given.rows,
          .width = given.width};
}

PackedMatmul checked_matmul(const dw_packed_matmul_job& given) {
  const PackedMatmul job{.weights = checked_packed(given.weights),
                         .is_transposed = given.is_transposed != 0,
                         .rows = checked_count("rows", given.rows),
                         .inputs = checked_count("inputs", given.inputs),
                         .outputs = checked_count("outputs", given.outputs),
                         .input = in_quads("input", given.input),
                         .output = required_values("output", given.output)};
  check_multiple("a row of weights", job.is_transposed ? job.outputs : job.inputs, kQuad);
  checked_count("the number of weights", job.inputs * job.outputs, 1,
                job.weights.groups * job.weights.group_size);
  checked_size("input or output", job.rows, std::max(job.inputs, job.outputs));
  return job;
}

IntegerGroups checked_groups(const dw_integers& given, bool has_codes) {
  checked_count("group_size", given.group_size, 1,
                kMaxSize / checked_count("groups", given.groups));
  checked_count("bits", given.bits, 1, DW_MAX_ROUNDED_BITS);
  if (has_codes) {
    if (given.bits != 4 && given.bits != 8) refuse("bits must be 4 or 8");
    check_multiple("the size of a group", given.group_size, 8 / given.bits);
    aligned("codes", given.codes, 1);
    aligned("parameters", given.parameters, 4);
  }
  return {.codes = static_cast<char*>(given.codes),
          .parameters = given.parameters,
          .groups = given.groups,
          .group_size = given.group_size,
          .bits = static_cast<int32_t>(given.bits),
          .is_asymmetric = (given.flags & DW_ASYMMETRIC) != 0,
          .is_unsigned = (given.flags & DW_UNSIGNED) != 0};
}

Quantizing checked_quantizing(const dw_quantizing& given) {
  const IntegerGroups output = checked_groups(given.output, given.output.codes != nullptr);
  if (output.is_unsigned) refuse("unsigned codes are only read");
  return {.values = required_values("values", given.values),
          .output = output,
          .rounding = rounding_of(given.seed)};
}

Dequantizing checked_dequantizing(const dw_dequantizing& given) {
  const IntegerGroups input = checked_groups(given.input, true);
  check_multiple("groups", input.groups, checked_count("parts", given.parts));
  return {.input = input, .parts = given.parts, .output = required_values("output", given.output)};
}

}  // namespace
}  // namespace dw

dw_status dw_pack(const dw_packing* packing, const dw_executor* executor) {
  return dw::run_checked(packing, executor, dw::checked_packing);
}

dw_status dw_unpack(const dw_unpacking* unpacking, const dw_executor* executor) {
  return dw::run_checked(unpacking, executor, dw::checked_unpacking);
}

dw_status dw_packed_matmul(const dw_packed_matmul_job* job, const dw_executor* executor) {
  return dw::run_checked(job, executor, dw::checked_matmul);
}

dw_status dw_quantize(const dw_quantizing* quantizing, const dw_executor* executor) {
  return dw::run_checked(quantizing, executor, dw::checked_quantizing);
}

dw_status dw_dequantize(const dw_dequantizing* dequantizing, const dw_executor* executor) {
  return dw::run_checked(dequantizing, executor, dw::checked_dequantizing);
}
