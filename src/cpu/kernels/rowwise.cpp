// The CPU kernel for row-wise operations: sums, activations, norms, softmax and dropout.
#include "cpu/kernels/rowwise.h"

#include <algorithm>

#include "cpu/kernels/wide.h"

namespace dw::cpu {
namespace {

// A job's terms, sorted by role, each with a pointer to the current row.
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

  // Returns the sum of a role's terms for one block. The role must have a term.
  template <class Types, class Extent>
  [[nodiscard]] DW_INLINE Wide sum_of(Role role, int64_t index, Extent extent) const {
    const auto values = [&](size_t i) {
      return Types::load(starts_[i], terms_[i].view.column_stride, index, extent);
    };
    const auto number = static_cast<size_t>(role);
    size_t i = firsts_[number];
    Wide sum = Types::scaled(values(i), terms_[i].factor);
    while (++i < firsts_[number + 1]) sum = fma(values(i), terms_[i].factor, sum);
    return sum;
  }

 private:
  static constexpr size_t kRoles = 4;

  std::array<Term, kMaxTerms> terms_{};
  std::array<Values, kMaxTerms> starts_{};
  std::array<size_t, kRoles + 1> firsts_{};
};

// Loads and stores for operands of any types, chosen at run time.
struct MixedTypes {
  DW_INLINE static Wide load(Values row, int64_t stride, int64_t index, auto extent) {
    if (stride == 0) return row.at(0);
    return with_format<false>(
        row.type, [&](auto format) { return load_row(format, row.data, index, extent); });
  }
  DW_INLINE static Wide scaled(Wide values, float factor) { return values * factor; }
  DW_INLINE static void store(Values row, int64_t index, auto extent, Wide values) {
    store_row(AnyFormat{row.type}, row.data, index, extent, values);
  }
};

// Loads and stores for operands that are all dense bfloat16, with factors of 1. With half the bytes
// to move, bfloat16 is limited by instructions rather than memory.
struct AllBfloat16 {
  static bool fits(const Rowwise& rowwise) {
    const auto is_dense = [](const View& view) {
      return view.values.type == Dtype::kBfloat16 && view.column_stride == 1;
    };
    return is_dense(rowwise.output) && (!rowwise.input_sum || is_dense(rowwise.input_sum)) &&
           std::all_of(rowwise.terms, rowwise.terms + rowwise.term_count,
                       [&](const Term& term) { return is_dense(term.view) && term.factor == 1; });
  }
  DW_INLINE static Wide load(Values row, int64_t /*stride*/, int64_t index, auto extent) {
    return load_row(Bfloat16{}, row.data, index, extent);
  }
  DW_INLINE static Wide scaled(Wide values, float /*factor*/) { return values; }
  DW_INLINE static void store(Values row, int64_t index, auto extent, Wide values) {
    store_row(QuickBfloat16{}, row.data, index, extent, values);
  }
};

// A row with SIMD reductions, for spread_of(). Its values are read(index, extent).
template <class Read>
struct Row {
  int64_t width;
  Read read;

  template <class Map>
  [[nodiscard]] DW_INLINE float sum(const Map& map) const {
    return sum_blocks(width, [&](int64_t index, auto extent) { return map(read(index, extent)); });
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

// Sum, Normalize and AnyFunction are the kinds of map_range(). Sums and norms have loops of their
// own, whose few values all stay in registers.
struct Sum {
  static constexpr bool kMayReread = false;
  DW_INLINE static Spread spread(const auto&... /*arguments*/) {
    return {.center = 0, .factor = 1};
  }
  DW_INLINE static Wide map(Function /*function*/, Spread /*spread*/, Wide x) { return x; }
};

struct Normalize {
  static constexpr bool kMayReread = true;
  DW_INLINE static Spread spread(const auto&... arguments) { return norm_spread(arguments...); }
  DW_INLINE static Wide map(Function /*function*/, Spread of, Wide x) { return normalized(of, x); }
};

struct AnyFunction {
  static constexpr bool kMayReread = true;
  DW_INLINE static Spread spread(const auto&... arguments) { return spread_of(arguments...); }
  DW_INLINE static Wide map(Function function, Spread of, Wide x) {
    return x.map([&](Floats each) { return apply(function, of, each); });
  }
};

template <class Kind, class Types>
DW_FLATTEN void map_range(const Rowwise rowwise, int64_t first, int64_t last) {
  const Function function = rowwise.function;
  const Dropout dropout = rowwise.dropout;
  const int64_t width = rowwise.width;
  KeptRow kept;  // NOLINT(*-member-init)
  Terms terms(rowwise);
  const auto input_sum_at = [&](int64_t index, auto extent) {
    return terms.sum_of<Types>(Role::kInput, index, extent);
  };

  for (int64_t number = first; number < last; ++number) {
    const RowIndex at = rowwise.index_of(number);
    terms.go_to(at);
    const Values output = rowwise.output.row(at);
    const Values input_sum = rowwise.input_sum.row(at);
    const bool is_reread = Kind::kMayReread && needs_whole_row(function);
    const auto input_at = kept.keep(is_reread ? width : 0, input_sum_at);
    const Row<decltype(input_at)> row{width, input_at};
    const Spread spread = Kind::spread(row, width, function, rowwise.eps);
    const uint32_t key = dropout.noise.key_of(number);
    for_each_block(width, [&](int64_t index, auto extent) {
      const Wide input = Kind::kMayReread ? input_at(index, extent) : input_sum_at(index, extent);
      const Wide value = Kind::map(function, spread, input);
      const Wide result =
          rowwise.finish(dropout.apply(value, key, columns_from(index)),
                         [&](Role role) { return terms.sum_of<Types>(role, index, extent); });
      if (input_sum) Types::store(input_sum, index, extent, input);
      Types::store(output, index, extent, result);
    });
  }
}

template <class Kind>
void map_any_types(const Rowwise& rowwise, int64_t first, int64_t last) {
  const bool is_bfloat16 = AllBfloat16::fits(rowwise);
  (is_bfloat16 ? map_range<Kind, AllBfloat16> : map_range<Kind, MixedTypes>)(rowwise, first, last);
}

}  // namespace

template <>
void map_row_range<kThisIsa>(const Rowwise& rowwise, int64_t first, int64_t last) {
  const Function function = rowwise.function;
  if (function == Function::kIdentity) {
    map_any_types<Sum>(rowwise, first, last);
  } else if (function == Function::kLayerNorm || function == Function::kRmsNorm) {
    map_any_types<Normalize>(rowwise, first, last);
  } else {
    map_range<AnyFunction, MixedTypes>(rowwise, first, last);
  }
}

}  // namespace dw::cpu
