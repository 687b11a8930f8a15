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

// The terms in order of their roles, at the start of one row.
class Terms {
 public:
  DW_INLINE explicit Terms(const Rowwise& rowwise) {
    size_t count = 0;
    for (size_t role = 0; role < kRoles; ++role) {
      for (int32_t i = 0; i < rowwise.term_count; ++i) {
        if (rowwise.terms[i].role == static_cast<Role>(role)) terms_[count++] = rowwise.terms[i];
      }
      firsts_[role + 1] = count;
    }
  }

  DW_INLINE void go_to(RowIndex at) {
    for (size_t i = 0; i < firsts_.back(); ++i) starts_[i] = terms_[i].view.row(at);
  }

  template <class Extent>
  [[nodiscard]] DW_INLINE Wide sum_of(Role role, int64_t index, Extent extent) const {
    Wide sum = filled(-0.0F);
    const auto number = static_cast<size_t>(role);
    for (size_t i = firsts_[number]; i < firsts_[number + 1]; ++i) {
      const Values start = starts_[i];
      const auto load = [&](auto format) {
        prefetch_ahead(format, start.data, index);
        return Wide{extent.load(format, start.data, index)};
      };
      const bool is_one_value = terms_[i].view.column_stride == 0;
      const Wide values = is_one_value ? filled(start.at(0)) : with_format<true>(start.type, load);
      sum = {per_vector([&](size_t v) {
        return fma(values.vectors[v], Floats(terms_[i].factor), sum.vectors[v]);
      })};
    }
    return sum;
  }

 private:
  static constexpr size_t kRoles = 4;

  std::array<Term, kMaxTerms> terms_{};
  std::array<Values, kMaxTerms> starts_{};
  std::array<size_t, kRoles + 1> firsts_{};
};

// A row for spread_of(), whose values are read(index, extent).
template <class Read>
struct Row {
  int64_t width;
  Read read;

  template <class Map>
  [[nodiscard]] DW_INLINE float sum(const Map& map) const {
    Wide sums = filled(0);
    for_each_block(width, [&](int64_t index, auto extent) {
      sums = sums + padded(read(index, extent).map(map), extent, 0);
    });
    const auto& [a, b, c, d] = sums.vectors;
    return xsimd::reduce_add((a + b) + (c + d));
  }

  [[nodiscard]] DW_INLINE float max() const {
    Floats peak(kLowest);
    for_each_block(width, [&](int64_t index, auto extent) {
      const Wide values = padded(read(index, extent), extent, kLowest);
      for (const Floats& each : values.vectors) peak = greater(peak, each);
    });
    return xsimd::reduce_max(peak);
  }
};

DW_INLINE void store(Values to, int64_t index, auto extent, const Wide& values) {
  extent.store(AnyFormat{to.type}, to.data, index, values.vectors);
}

// A function of the whole row reads it three times, so up to this many values are kept as floats.
constexpr int64_t kStagedValues = 4096;

// Plain sums have a loop of their own, whose few values all stay in registers.
template <bool kIsSum>
DW_FLATTEN void map_range(const Rowwise rowwise, int64_t first, int64_t last) {
  const Function function = kIsSum ? Function::kIdentity : rowwise.function;
  const Dropout dropout = rowwise.dropout;
  const int64_t staged_width = needs_whole_row(function) ? lesser(rowwise.width, kStagedValues) : 0;
  std::array<Wide, kStagedValues / kBlockSize> staged;  // NOLINT(*-member-init)
  const auto block_at = [&](int64_t index) -> Wide& {
    return staged[static_cast<size_t>(index) / kBlockSize];
  };
  Terms terms(rowwise);
  const auto input_at = [&](int64_t index, auto extent) {
    return index < staged_width ? block_at(index) : terms.sum_of(Role::kInput, index, extent);
  };
  const Row<decltype(input_at)> row{rowwise.width, input_at};

  for (int64_t number = first; number < last; ++number) {
    const RowIndex at = rowwise.index_of(number);
    terms.go_to(at);
    for_each_block(staged_width, [&](int64_t index, auto extent) {
      block_at(index) = terms.sum_of(Role::kInput, index, extent);
    });
    const Spread spread = spread_of(row, rowwise.width, function, rowwise.eps);
    const uint32_t key = dropout.noise.key_of(number);
    const Values output = rowwise.output.row(at);
    const Values input_sum = rowwise.input_sum.row(at);
    for_each_block(rowwise.width, [&](int64_t index, auto extent) {
      const Wide input = input_at(index, extent);
      Wide kept = input;
      if (function != Function::kIdentity) {
        kept = input.map([&](Floats x) { return apply(function, spread, x); });
      }
      if (dropout.threshold != 0) {
        kept = {per_vector(
            [&](size_t i) { return dropout.apply(kept.vectors[i], key, columns_of(index, i)); })};
      }
      const Wide result =
          rowwise.finish(kept, [&](Role role) { return terms.sum_of(role, index, extent); });
      if (input_sum) store(input_sum, index, extent, input);
      store(output, index, extent, result);
    });
  }
}

}  // namespace

template <>
void map_row_range<kThisIsa>(const Rowwise& rowwise, int64_t first, int64_t last) {
  const bool is_sum = rowwise.function == Function::kIdentity;
  (is_sum ? map_range<true> : map_range<false>)(rowwise, first, last);
}

}  // namespace dw::cpu
