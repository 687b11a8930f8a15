// Tests of the float16 and bfloat16 conversions, through optimizer steps whose result is exact.
#include <bit>
#include <cmath>

#include "model.h"

namespace test {
namespace {

constexpr std::array<uint8_t, 2> kHalves{DW_FLOAT16, DW_BFLOAT16};

bool same(double a, double b) { return a == b || (std::isnan(a) && std::isnan(b)); }

// Returns options with which Lion copies the gradient into the first moment.
dw_options copying() {
  dw_options options = kOptions;
  options.lr = options.beta2 = options.weight_decay = 0;
  return options;
}

const Case kWiden("every 16-bit value widens exactly", [](const auto& executor) {
  for (const uint8_t type : kHalves) {
    Model model{Parameter(65536, Types{.param = DW_FLOAT32, .grad = type, .state = DW_FLOAT32})};
    auto* codes = static_cast<uint16_t*>(model[0].grad.data());
    for (size_t i = 0; i < 65536; ++i) codes[i] = static_cast<uint16_t>(i);
    Call(DW_LION, model, {copying()}).run(executor);
    for (size_t i = 0; i < 65536; ++i) {
      expect(same(model[0].mean.at(i), decode(codes[i], type)), "the code's value");
    }
  }
});

// Returns hard cases for rounding: values' upper midpoints, the floats on either side of them, and
// NaNs that rounding could lose.
std::vector<float> hard_to_round(uint8_t type) {
  std::vector<float> values{HUGE_VALF, -HUGE_VALF, 1e38F, 1e-44F};
  for (const uint32_t nan : {0x7fffffffU, 0xffffffffU, 0x7f800001U}) {
    values.push_back(std::bit_cast<float>(nan));
  }
  for (uint32_t code = 0; code < 65536; code += code % 1024 < 1016 ? 7U : 1U) {
    const double value = decode(static_cast<uint16_t>(code), type);
    if (!std::isfinite(value)) continue;
    const auto tie = static_cast<float>(value + std::copysign(spacing(value, type) / 2, value));
    values.insert(values.end(), {tie, std::nextafter(tie, 0.0F), std::nextafter(tie, 2 * tie)});
  }
  return values;
}

const Case kNarrow("narrowing rounds to nearest, ties to even", [](const auto& executor) {
  for (const uint8_t type : kHalves) {
    const auto values = hard_to_round(type);
    Model model{
        Parameter(values.size(), Types{.param = DW_FLOAT32, .grad = DW_FLOAT32, .state = type})};
    std::ranges::copy(values, static_cast<float*>(model[0].grad.data()));
    Call(DW_LION, model, {copying()}).run(executor);
    for (size_t i = 0; i < values.size(); ++i) {
      expect(same(model[0].mean.at(i), rounded(values[i], type)), "the nearest value");
    }
  }
});

const Case kAllBfloat16("all-bfloat16 steps round ties to even, and keep NaN", [](const auto& on) {
  dw_options options = copying();
  options.beta2 = 0.5;  // The mean of two neighbours is a tie.
  Model model{
      Parameter(65535, Types{.param = DW_BFLOAT16, .grad = DW_BFLOAT16, .state = DW_BFLOAT16})};
  auto* means = static_cast<uint16_t*>(model[0].mean.data());
  auto* grads = static_cast<uint16_t*>(model[0].grad.data());
  for (size_t i = 0; i < 65535; ++i) {
    means[i] = static_cast<uint16_t>(i);
    grads[i] = static_cast<uint16_t>(i + 1);
  }
  const Parameter before = model[0];
  Call(DW_LION, model, {options}).run(on);
  for (size_t i = 0; i < 65535; ++i) {
    const double tie = (before.mean.at(i) + before.grad.at(i)) / 2;
    expect(same(model[0].mean.at(i), rounded(tie, DW_BFLOAT16)), "the even neighbour");
  }
});

}  // namespace
}  // namespace test
