#include "cpu/kernels/rowwise.h"

#include "cpu/kernels/formats.h"

namespace dw::cpu {
namespace {

// A block with arithmetic. Going through the terms once for a whole block keeps that cheap.
struct Wide {
  Block vectors;

  template <class Map>
  [[nodiscard]] DW_INLINE Wide map(const Map& each) const {
    return {per_vector([&](size_t i) { return each(vectors[i]); })};
  }
  DW_INLINE Wide operator+(const Wide& other) const {
    return {per_vector([&](size_t i) { return vectors[i] + other.vectors[i]; })};
  }
  DW_INLINE Wide operator*(const Wide& other) const {
    return {per_vector([&](size_t i) { return vectors[i] * other.vectors[i]; })};
  }
};

DW_INLINE Wide filled(float value) {
  return {per_vector([&](size_t) { return Floats(value); })};
}

DW_INLINE Wide padded(const Wide& values, Whole /*extent*/, float /*filler*/) { return values; }

DW_INLINE Wide padded(const Wide& values, Partial extent, float filler) {
  Wide result = filled(filler);
  std::memcpy(static_cast<void*>(&result), &values, static_cast<size_t>(extent.count) * 4);
  return result;
}

class Row {
 public:
  DW_INLINE Row(const Rowwise& rowwise, RowIndex at) : rowwise_(rowwise) {
    for (int32_t i = 0; i < rowwise.term_count; ++i)
      starts_[static_cast<size_t>(i)] = rowwise.terms[i].view.row(at);
  }

  template <class Extent>
  [[nodiscard]] DW_INLINE Wide sum_of(Role role, int64_t index, Extent extent) const {
    Wide sum = filled(-0.0F);
    for (int32_t i = 0; i < rowwise_.term_count; ++i) {
      const Term& term = rowwise_.terms[i];
      if (term.role != role) continue;
      const Values start = starts_[static_cast<size_t>(i)];
      const auto load = [&](auto format) { return Wide{extent.load(format, start.data, index)}; };
      const Wide values =
          term.view.column_stride == 0 ? filled(start.at(0)) : with_format<true>(start.type, load);
      sum = sum + (values * filled(term.factor));
    }
    return sum;
  }

  template <class Map>
  [[nodiscard]] DW_INLINE float sum(const Map& map) const {
    Wide sums = filled(0);
    for_each_block(rowwise_.width, [&](int64_t index, auto extent) {
      sums = sums + padded(sum_of(Role::kInput, index, extent).map(map), extent, 0);
    });
    const auto& [a, b, c, d] = sums.vectors;
    return xsimd::reduce_add((a + b) + (c + d));
  }

  [[nodiscard]] DW_INLINE float max() const {
    Floats peak(kLowest);
    for_each_block(rowwise_.width, [&](int64_t index, auto extent) {
      const Wide values = padded(sum_of(Role::kInput, index, extent), extent, kLowest);
      for (const Floats& each : values.vectors) peak = greater(peak, each);
    });
    return xsimd::reduce_max(peak);
  }

 private:
  const Rowwise& rowwise_;
  std::array<Values, kMaxTerms> starts_{};
};

DW_FLATTEN void map_row(const Rowwise& rowwise, int64_t number) {
  const RowIndex at = rowwise.index_of(number);
  const uint32_t key = rowwise.dropout.noise.key_of(number);
  const Row row(rowwise, at);
  const Function function = rowwise.function;
  const Spread spread = spread_of(row, rowwise.width, function, rowwise.eps);
  const Values output = rowwise.output.row(at);
  const Values input_sum = rowwise.input_sum.row(at);
  for_each_block(rowwise.width, [&](int64_t index, auto extent) {
    const auto sum_of = [&](Role role) { return row.sum_of(role, index, extent); };
    const Wide input = sum_of(Role::kInput);
    const Wide kept{per_vector([&](size_t i) {
      const Floats value = apply(function, spread, input.vectors[i]);
      return rowwise.dropout.apply(value, key, columns_of(index, i));
    })};
    const Wide result = rowwise.finish(kept, sum_of);
    if (input_sum) extent.store(AnyFormat{input_sum.type}, input_sum.data, index, input.vectors);
    extent.store(AnyFormat{output.type}, output.data, index, result.vectors);
  });
}

}  // namespace

template <>
void map_row_range<kThisIsa>(const Rowwise& rowwise, int64_t first, int64_t last) {
  for (int64_t row = first; row < last; ++row) map_row(rowwise, row);
}

}  // namespace dw::cpu
