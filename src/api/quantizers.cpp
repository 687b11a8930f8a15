// The entry points for the quantizers.
#include "cpu/quantizers.h"

#include "api/arrays.h"
#include "api/counters.h"
#include "api/matrices.h"
#include "api/status.h"
#include "core/sizes.h"
#include "cuda/quantizers.h"

namespace dw {
namespace {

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

dw_status dw_quantize(const dw_quantizing* quantizing, const dw_executor* executor) {
  return dw::run_checked(quantizing, executor, dw::checked_quantizing);
}

dw_status dw_dequantize(const dw_dequantizing* dequantizing, const dw_executor* executor) {
  return dw::run_checked(dequantizing, executor, dw::checked_dequantizing);
}
