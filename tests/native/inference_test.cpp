// Tests of the row-wise kernels against double precision.
#include <array>

#include "harness.h"
#include "reference.h"

namespace test {
namespace {

constexpr std::array<uint8_t, 3> kFloats{DW_FLOAT32, DW_FLOAT16, DW_BFLOAT16};

const Case kRows("each function of rows, with its terms", [](const auto& executor) {
  Store store(1);
  for (const int64_t width : {1, 31, 64, 700}) {
    for (int64_t function = DW_IDENTITY; function <= DW_SOFTMAX; ++function) {
      const uint8_t type = kFloats.at(static_cast<size_t>((function + width) % 3));
      const auto view = [&](int64_t stride) {
        return dw_view{store.random(type, stride + width, 4), {0, 0, stride, 1}};
      };
      const std::array terms{dw_term{.view = view(width), .factor = 1, .role = DW_INPUT},
                             dw_term{.view = view(0), .factor = 0.5, .role = DW_INPUT},
                             dw_term{.view = view(0), .factor = 1, .role = DW_GAIN},
                             dw_term{.view = view(width), .factor = -1, .role = DW_SHIFT}};
      const dw_rowwise call{.shape = {1, 1, 2, width},
                            .function = function,
                            .eps = 0.1,
                            .gain_offset = 0.25,
                            .output = view(width),
                            .terms = terms.data(),
                            .term_count = terms.size()};
      expect(dw_map_rows(&call, &executor) == DW_OK, "success");

      const auto term = [&](size_t i) { return store.read(terms.at(i).view.values); };
      const std::array given{term(0), term(1), term(2), term(3)};
      Doubles expected;
      for (const size_t start : {size_t{0}, given[1].size()}) {
        Doubles row = given[1];
        for (size_t i = 0; i < row.size(); ++i) row[i] = given[0][start + i] + (row[i] / 2);
        row = expected_function(function, call.eps, row);
        for (size_t i = 0; i < row.size(); ++i) {
          expected.push_back((row[i] * (given[2][i] + 0.25)) - given[3][start + i]);
        }
      }
      expect_close(store.read(call.output.values), expected, 1e-5 + spacing(1, type));
    }
  }
  expect(store.stayed_in_bounds(), "no stray writes");
});

// Returns the input's gradient by central differences, so without the kernel's own formulas.
Doubles expected_gradient(int64_t function, Doubles row, const Doubles& gradient) {
  Doubles result(row.size());
  for (size_t i = 0; i < row.size(); ++i) {
    for (const double step : {1e-5, -1e-5}) {
      row[i] += step;
      const Doubles moved = expected_function(function, 0.1, row);
      row[i] -= step;
      for (size_t j = 0; j < row.size(); ++j) result[i] += moved[j] * gradient[j] / (2 * step);
    }
  }
  return result;
}

const Case kGradients("the gradient of rows, with its sums", [](const auto& executor) {
  Store store(3);
  for (const int64_t width : {1, 19, 64, 300}) {
    for (const int64_t function : {DW_IDENTITY, DW_GELU_TANH, DW_LAYER_NORM}) {
      const uint8_t type = kFloats.at(static_cast<size_t>((function + width) % 3));
      const auto rows = [&](int64_t count) { return store.random(type, count * width, 1); };
      const std::array arrays{rows(3), rows(3), store.random(type, width, 0, 1), rows(3)};
      const auto& [gradient, input, gain, output] = arrays;
      const int64_t kinds = function == DW_LAYER_NORM ? 2 : 1;
      const dw_values sums = store.random(DW_FLOAT32, 2 * kinds * width, 1);
      const dw_backward call{.rows = 3,
                             .width = width,
                             .rows_per_task = 2,
                             .function = function,
                             .eps = 0.1,
                             .type = type,
                             .gradient = gradient.data,
                             .input = input.data,
                             .gain = gain.data,
                             .output = output.data,
                             .sums = sums.data};
      expect(dw_backward_rows(&call, &executor) == DW_OK, "success");

      const auto row = [&](dw_values values, int64_t index) {
        const Doubles all = store.read(values);
        return Doubles(all.begin() + (index * width), all.begin() + ((index + 1) * width));
      };
      for (int64_t i = 0; i < 3; ++i) {
        const Doubles expected = expected_gradient(function, row(input, i), row(gradient, i));
        expect_close(row(output, i), expected, 1e-5 + spacing(1, type));
        // The last task has one row.
        if (i == 2) expect_close(row(sums, kinds), kinds == 2 ? row(gradient, i) : expected, 1e-5);
      }
    }
  }
  expect(store.stayed_in_bounds(), "no stray writes");
});

}  // namespace
}  // namespace test
