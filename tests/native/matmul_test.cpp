// Tests of the matmul kernels against double precision, for floats and for integer weights.
#include <algorithm>
#include <array>
#include <cmath>
#include <random>

#include "harness.h"
#include "model.h"
#include "reference.h"

namespace test {
namespace {

constexpr std::array<int64_t, 5> kFormats{DW_FLOAT32, DW_FLOAT16, DW_BFLOAT16, DW_INT8, DW_INT4};

struct Shape {
  int64_t rows, inputs, outputs, group_size;
};

// Returns the most by which the CPU's rounding of each input value may change it, as
// deepwheel_inference.h describes that.
Doubles rounding_bounds(const Doubles& row, int64_t format) {
  const size_t block = format == DW_INT4 ? DW_GROUP_UNIT : row.size();
  Doubles bounds;
  for (size_t first = 0; first < row.size(); first += block) {
    const size_t last = std::min(first + block, row.size());
    double largest = 0;
    for (size_t i = first; i < last; ++i) largest = std::max(largest, std::abs(row[i]));
    bounds.resize(last, largest / (format == DW_INT4 ? 127 : 32767) / 2);
  }
  return bounds;
}

// Makes an input that survives the rounding for int4: integers up to 127, times a power of two
// that differs by block.
void make_exact(Store& store, dw_values input, const Shape& shape) {
  Doubles values = store.read(input);
  for (size_t i = 0; i < values.size(); ++i) {
    const size_t column = i % static_cast<size_t>(shape.inputs);
    const size_t step = (i - (column % DW_GROUP_UNIT)) % 3;
    const double code = column % DW_GROUP_UNIT == 0 ? -127 : std::round(127 * values[i]);
    values[i] = std::ldexp(code, -7 - static_cast<int>(step));
  }
  store.write(input, values);
}

dw_matmul_job job_of(Store& store, int64_t format, const Shape& shape) {
  const int64_t type = (format + shape.rows) % 3;
  return {.matrix =
              store.matrix(format, shape.outputs, shape.inputs, shape.rows != 2, shape.group_size),
          .input = store.random(type, shape.rows * shape.inputs, 1),
          .output = store.random(type, shape.rows * shape.outputs, 0),
          .rows = shape.rows};
}

void check(int64_t format, const Shape& shape, bool is_aligned, const dw_executor& executor) {
  Store store(2, is_aligned);
  const dw_matmul_job call = job_of(store, format, shape);
  if (format == DW_INT4) make_exact(store, call.input, shape);
  expect(dw_matmul(&call, &executor) == DW_OK && store.stayed_in_bounds(), "success");
  const double rounding = format == DW_INT8 && executor.gpu == DW_CPU ? 5e-5 : 0;
  expect_close(store.read(call.output), expected_matmul(store, call.matrix, store.read(call.input)),
               1e-5 + rounding + spacing(1, static_cast<uint8_t>(call.output.type)));
}

const Case kRagged("matmuls of ragged sizes", [](const auto& executor) {
  for (const int64_t format : kFormats) {
    for (const Shape shape : {Shape{.rows = 1, .inputs = 1, .outputs = 1},
                              {.rows = 1, .inputs = 1040, .outputs = 41},
                              {.rows = 2, .inputs = 33, .outputs = 130},
                              {.rows = 5, .inputs = 9000, .outputs = 3},
                              {.rows = 50, .inputs = 7, .outputs = 6},
                              {.rows = 20, .inputs = 4000, .outputs = 2},
                              {.rows = 11, .inputs = 70, .outputs = 67},
                              {.rows = 35, .inputs = 531, .outputs = 35},
                              {.rows = 15, .inputs = 550, .outputs = 35},  // in pairs
                              {.rows = 198, .inputs = 64, .outputs = 3},
                              {.rows = 203, .inputs = 19, .outputs = 131}}) {
      check(format, shape, /*is_aligned=*/false, executor);
    }
  }
});

const Case kAligned("matmuls of any aligned size and group", [](const auto& executor) {
  std::mt19937 random = seeded(7);
  const auto up_to = [&](int64_t most) {
    return 1 + (static_cast<int64_t>(random() % 1000) % most);
  };
  for (const int64_t format : kFormats) {
    for (int i = 0; i < 12; ++i) {
      const int64_t group_size = DW_GROUP_UNIT * up_to(i % 2 == 0 ? 2 : 20);
      const Shape shape{.rows = up_to(i < 8 ? 4 : 20),
                        .inputs = group_size * up_to(2500 / group_size),
                        .outputs = up_to(70),
                        .group_size = group_size};
      check(format, shape, /*is_aligned=*/true, executor);
    }
    check(format, {.rows = 1, .inputs = 128, .outputs = 700, .group_size = 32}, true, executor);
    check(format, {.rows = 1, .inputs = 32768, .outputs = 5, .group_size = 32}, true, executor);
    check(format, {.rows = 2, .inputs = 32800, .outputs = 2}, true, executor);
  }
});

const Case kRounding(
    "the input's rounding stays in its bounds", Where::kCpu, [](const auto& executor) {
      for (const int64_t format : {int64_t{DW_INT8}, int64_t{DW_INT4}}) {
        for (const int64_t rows : {1, 9}) {
          Store store(3);
          dw_matmul_job call =
              job_of(store, format, {.rows = rows, .inputs = 96, .outputs = 40, .group_size = 32});
          call.input = store.random(DW_FLOAT32, rows * 96, 1);
          call.output = store.random(DW_FLOAT32, rows * 40, 0);
          Doubles input = store.read(call.input);
          input[40] = 300;  // an outlier, which may harm only its own block or row
          store.write(call.input, input);
          expect(dw_matmul(&call, &executor) == DW_OK, "success");

          Doubles sizes = expected_weights(store, call.matrix);
          for (double& each : sizes) each = std::abs(each);
          const Doubles errors = combine(store.read(call.output),
                                         expected_matmul(store, call.matrix, input), std::minus());
          for (int64_t i = 0; i < rows * 40; ++i) {
            const double bound =
                dot(rounding_bounds(slice(input, i / 40, 96), format), slice(sizes, i % 40, 96));
            expect(std::abs(errors[static_cast<size_t>(i)]) <= bound, "an error within the bound");
          }
        }
      }
    });

const Case kExtremes(
    "the largest codes do not overflow, and NaN spreads", [](const auto& executor) {
      constexpr int64_t kInputs = 16384;
      for (const int64_t format : {int64_t{DW_INT8}, int64_t{DW_INT4}}) {
        for (const int64_t rows : {3, 9}) {
          Store store(4, /*is_aligned=*/true);
          const dw_matmul_job call =
              job_of(store, format, {.rows = rows, .inputs = kInputs, .outputs = 1});
          std::fill_n(static_cast<int8_t*>(call.matrix.weights.data),
                      format == DW_INT4 ? kInputs / 2 : kInputs, format == DW_INT4 ? -1 : -128);
          Doubles input(static_cast<size_t>(rows * kInputs), -1);
          std::fill_n(input.begin(), kInputs, 0);
          input.back() = NAN;
          store.write(call.input, input);
          expect(dw_matmul(&call, &executor) == DW_OK, "success");

          Doubles found = store.read(call.output);
          Doubles expected = expected_matmul(store, call.matrix, input);
          expect(std::isnan(found.back()), "NaN in the row that had one");
          found.back() = expected.back() = 0;
          expect_close(found, expected, 1e-4 + spacing(1, static_cast<uint8_t>(call.output.type)));
        }
      }
    });

const Case kExpansion("weights as floats", [](const auto& executor) {
  for (const int64_t format : kFormats) {
    for (const Shape shape :
         {Shape{.inputs = 37, .outputs = 3}, {.inputs = 1056, .outputs = 4, .group_size = 96}}) {
      Store store(5);
      const dw_expansion call{
          .matrix = store.matrix(format, shape.outputs, shape.inputs, false, shape.group_size),
          .output = store.random(DW_FLOAT32, shape.outputs * shape.inputs, 0)};
      expect(dw_expand_matrix(&call, &executor) == DW_OK && store.stayed_in_bounds(), "success");
      expect_close(store.read(call.output), expected_weights(store, call.matrix), 1e-7);
    }
  }
});

}  // namespace
}  // namespace test
