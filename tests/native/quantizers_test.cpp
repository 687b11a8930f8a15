// Tests of the quantizers against their definitions, in buffers that end where their values do.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <random>
#include <string>
#include <vector>

#include "arrays.h"
#include "deepwheel_inference.h"
#include "harness.h"

namespace test {
namespace {

struct Widths {
  int64_t exponent, mantissa;
};

constexpr std::array<Widths, 5> kFormats{{{.exponent = 2, .mantissa = 1},
                                          {.exponent = 3, .mantissa = 2},
                                          {.exponent = 4, .mantissa = 3},
                                          {.exponent = 5, .mantissa = 2},
                                          {.exponent = 4, .mantissa = 7}}};

size_t as_size(int64_t count) { return static_cast<size_t>(count); }

double power(int64_t exponent) { return std::ldexp(1.0, static_cast<int>(exponent)); }

Array random_array(int64_t type, int64_t size) {
  std::mt19937 generator(static_cast<unsigned>(size));
  Array array(static_cast<uint8_t>(type % 3), as_size(size));
  for (size_t i = 0; i < array.size(); ++i) {
    array.set(i, (static_cast<double>(generator()) / 0x1p31) - 1);
  }
  return array;
}

dw_values values_of(Array& array) { return {array.data(), array.type()}; }

// A buffer of packed minifloats, with a reference decoder that reads it bit by bit.
struct PackedArray {
  PackedArray(Widths widths, bool has_zero, int64_t groups, int64_t group_size)
      : bits(1 + widths.exponent + widths.mantissa),
        stride((group_size * bits / 8) + 4),
        bytes(as_size(groups * stride)),
        packed{.codes = bytes.data(),
               .scales = bytes.data() + stride - 4,
               .code_stride = stride,
               .scale_stride = stride,
               .groups = groups,
               .group_size = group_size,
               .exponent_bits = widths.exponent,
               .mantissa_bits = widths.mantissa,
               .has_zero = has_zero ? 1 : 0} {}

  [[nodiscard]] dw_matrix matrix(int64_t outputs, int64_t inputs) const {
    return {.weights = {packed.codes, DW_MINIFLOATS},
            .scales = {packed.scales, DW_FLOAT32},
            .outputs = outputs,
            .inputs = inputs,
            .group_size = packed.group_size,
            .code_stride = stride,
            .scale_stride = stride,
            .exponent_bits = packed.exponent_bits,
            .mantissa_bits = packed.mantissa_bits,
            .has_zero = packed.has_zero};
  }

  [[nodiscard]] double scale_at(int64_t index) const {
    float scale = 0;
    std::memcpy(&scale, &bytes[as_size((index / packed.group_size * stride) + stride - 4)], 4);
    return scale;
  }

  [[nodiscard]] double at(int64_t index) const {
    const int64_t start =
        (index / packed.group_size * stride * 8) + (index % packed.group_size * bits);
    const auto field = [&](int64_t first, int64_t count) {
      int value = 0;
      for (int64_t bit = start + first + count - 1; bit >= start + first; --bit) {
        value = (2 * value) + ((bytes[as_size(bit / 8)] >> (bit % 8)) & 1);
      }
      return value;
    };
    const int exponent = field(packed.mantissa_bits, packed.exponent_bits);
    const double fraction = field(0, packed.mantissa_bits) / power(packed.mantissa_bits);
    const double size = packed.has_zero != 0 && exponent == 0 ? 2 * fraction : 1 + fraction;
    return size * std::exp2(exponent + 1 - power(packed.exponent_bits - 1)) * scale_at(index) *
           (field(bits - 1, 1) == 0 ? 1 : -1);
  }

  int64_t bits;
  int64_t stride;
  std::vector<uint8_t> bytes;
  dw_packed packed;
};

Array fill(const PackedArray& array, int64_t type, int64_t seed, const dw_executor& executor) {
  Array input = random_array(type, array.packed.groups * array.packed.group_size);
  const dw_packing packing{.input = values_of(input), .output = array.packed, .seed = seed};
  expect(dw_pack(&packing, &executor) == DW_OK, dw_last_error());
  return input;
}

const Case kRoundTrips("minifloats round to a neighbour, and decode", [](const auto& executor) {
  int64_t turn = 0;
  for (const Widths widths : kFormats) {
    for (const int64_t size : {8, 72, 512, 1000}) {
      ++turn;
      const PackedArray array(widths, turn % 8 < 4 || size == 512, 9, size);
      const bool is_stochastic = size == 72;
      const Array input = fill(array, turn, is_stochastic ? 7 : -1, executor);
      Array output = random_array(turn + 1, 9 * size);
      const dw_unpacking unpacking{
          .input = array.packed, .output = values_of(output), .rows = 1, .width = 9 * size};
      expect(dw_unpack(&unpacking, &executor) == DW_OK, "success");
      const double smallest_normal = std::ldexp(1.0, 2 - (1 << (widths.exponent - 1)));
      for (int64_t i = 0; i < 9 * size; ++i) {
        const double given = input.at(as_size(i));
        const double step = std::abs(given) / power(widths.mantissa);
        const double allowed =
            std::max(is_stochastic ? step : step / 2, smallest_normal / 2 * array.scale_at(i));
        expect(std::abs(array.at(i) - given) <= allowed * 1.0001, "a neighbour");
        expect(output.at(as_size(i)) == rounded(static_cast<float>(array.at(i)), output.type()),
               "the code's value");
      }
    }
  }
});

const Case kIndexes("an index out of range reads nothing", [](const auto& executor) {
  const PackedArray array({.exponent = 4, .mantissa = 3}, true, 3, 16);
  fill(array, DW_FLOAT32, -1, executor);
  const std::array<int64_t, 4> indexes{3, 4, -1, INT64_MAX};
  Array output(DW_FLOAT32, 48);
  const dw_unpacking unpacking{.input = array.packed,
                               .output = values_of(output),
                               .indexes = indexes.data(),
                               .rows = 4,
                               .width = 12};
  expect(dw_unpack(&unpacking, &executor) == DW_OK, "success");
  for (int64_t i = 0; i < 48; ++i) {
    const double found = output.at(as_size(i));
    expect(i < 12 ? found == static_cast<float>(array.at(36 + i)) : std::isnan(found), "NaN");
  }
});

void check_matmul(const PackedArray& weights, dw_matmul_job call, bool is_transposed,
                  const dw_executor& executor) {
  const int64_t inputs = is_transposed ? call.matrix.outputs : call.matrix.inputs;
  const int64_t outputs = is_transposed ? call.matrix.inputs : call.matrix.outputs;
  Array input = random_array(call.rows, call.rows * inputs);
  Array output = random_array(DW_FLOAT32, call.rows * outputs);
  call.input = values_of(input);
  call.output = values_of(output);
  expect((is_transposed ? dw_transposed_matmul : dw_matmul)(&call, &executor) == DW_OK, "success");
  for (int64_t i = 0; i < call.rows * outputs; ++i) {
    const int64_t column = i % outputs;
    double sum = 0;
    for (int64_t k = 0; k < inputs; ++k) {
      const int64_t at = is_transposed ? (k * outputs) + column : (column * inputs) + k;
      sum += input.at(as_size((i / outputs * inputs) + k)) * weights.at(at);
    }
    expect(std::abs(output.at(as_size(i)) - sum) < 1e-4, "the matmul");
  }
}

void check_expansion(const PackedArray& weights, const dw_matrix& matrix,
                     const dw_executor& executor) {
  Array output(DW_FLOAT32, as_size(matrix.outputs * matrix.inputs));
  const dw_expansion call{.matrix = matrix, .output = values_of(output)};
  expect(dw_expand_matrix(&call, &executor) == DW_OK, "success");
  for (size_t i = 0; i < output.size(); ++i) {
    expect(output.at(i) == static_cast<float>(weights.at(static_cast<int64_t>(i))), "a weight");
  }
}

const Case kMatmuls("matmuls with packed weights", [](const auto& executor) {
  struct Shape {
    int64_t rows, height, width, group_size;
  };
  for (const Widths widths : kFormats) {
    for (const Shape shape : {Shape{.rows = 1, .height = 6, .width = 1100, .group_size = 264},
                              {.rows = 2, .height = 10, .width = 1028, .group_size = 40},
                              {.rows = 50, .height = 2, .width = 4, .group_size = 8},
                              {.rows = 3, .height = 4, .width = 192, .group_size = 256},
                              {.rows = 1, .height = 13, .width = 1152, .group_size = 192},
                              {.rows = 11, .height = 6, .width = 320, .group_size = 128},
                              {.rows = 2, .height = 3, .width = 64, .group_size = 64}}) {
      const PackedArray weights(widths, shape.rows != 2,
                                shape.height * shape.width / shape.group_size, shape.group_size);
      fill(weights, DW_FLOAT32, -1, executor);
      const auto [rows, height, width, group_size] = shape;
      const dw_matmul_job call{.matrix = weights.matrix(height, width), .rows = rows};
      check_matmul(weights, call, /*is_transposed=*/false, executor);
      check_matmul(weights, call, /*is_transposed=*/true, executor);
      check_expansion(weights, call.matrix, executor);
    }
  }
});

const Case kIntegers("integer codes, and the sum of their parts", [](const auto& executor) {
  for (const int64_t size : {2, 64, 70, 602}) {
    for (const int64_t bits : {4, 8}) {
      const int64_t flags = size % 4 == 0 ? 0 : DW_ASYMMETRIC;
      Array input = random_array(size, 4 * size);
      std::vector<char> codes(as_size(4 * size * bits / 8));
      std::vector<float> parameters(as_size(4 * (1 + flags)));
      const dw_integers groups{.codes = codes.data(),
                               .parameters = parameters.data(),
                               .groups = 4,
                               .group_size = size,
                               .bits = bits,
                               .flags = flags};
      const dw_quantizing quantizing{.values = values_of(input), .output = groups, .seed = -1};
      Array output(DW_FLOAT32, as_size(2 * size));
      const dw_dequantizing dequantizing{.input = groups, .parts = 2, .output = values_of(output)};
      expect(dw_quantize(&quantizing, &executor) == DW_OK, "success");
      expect(dw_dequantize(&dequantizing, &executor) == DW_OK, "success");

      const Array before = input;
      const dw_quantizing in_place{
          .values = values_of(input),
          .output = {.groups = 4, .group_size = size, .bits = bits, .flags = flags},
          .seed = 3};
      expect(dw_quantize(&in_place, &executor) == DW_OK, "success");
      expect(input != before || size == 2, "a change, unless the values are the range's ends");
      const double step = 2.0 / power(bits);
      for (size_t i = 0; i < output.size(); ++i) {
        const double sum = before.at(i) + before.at(i + output.size());
        expect(std::abs(output.at(i) - sum) <= 2 * step, "the sum, within a step of each part");
        expect(std::abs(input.at(i) - before.at(i)) <= step + spacing(1, input.type()), "a level");
      }
    }
  }
});

const Case kRefusals("bad packed weights are refused", [](const auto& executor) {
  struct Fault {
    const char* message;
    void (*make)(dw_matrix& matrix);
  };
  for (const Fault& fault : {
           Fault{"none of", [](auto& matrix) { matrix.mantissa_bits = 4; }},
           Fault{"multiple of 8", [](auto& matrix) { matrix.group_size = 4; }},
           Fault{"outputs is", [](auto& matrix) { matrix.outputs = INT64_MAX; }},
           Fault{"code_stride", [](auto& matrix) { matrix.code_stride = 4; }},
           Fault{"no memory", [](auto& matrix) { matrix.scales = {}; }},
           Fault{"aligned",
                 [](auto& matrix) {
                   matrix.weights.data = static_cast<char*>(matrix.weights.data) + 1;
                 }},
           Fault{"multiple of 4", [](auto& matrix) { --matrix.inputs; }},
           Fault{"only minifloats", [](auto& matrix) { matrix.weights.type = DW_INT8; }},
           Fault{"multiple of 32", [](auto& matrix) { matrix.weights.type = DW_INT4; }},
           Fault{"only quantized", [](auto& matrix) { matrix.weights.type = DW_FLOAT16; }},
       }) {
    const PackedArray weights({.exponent = 4, .mantissa = 3}, true, 2, 8);
    Array values(DW_FLOAT32, 8);
    // NOLINTNEXTLINE(misc-const-correctness): a fault changes it
    dw_matmul_job call{.matrix = weights.matrix(2, 8),
                       .input = values_of(values),
                       .output = values_of(values),
                       .rows = 1};
    fault.make(call.matrix);
    expect(dw_transposed_matmul(&call, &executor) == DW_BAD_ARGUMENT, fault.message);
    expect(std::string(dw_last_error()).find(fault.message) != std::string::npos, dw_last_error());
  }
});

}  // namespace
}  // namespace test
