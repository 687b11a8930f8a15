// The row-wise operation on a GPU: vectorized where the layout allows, and else value by value.
#pragma once

#include "cuda/kernels/row_team.h"
#include "cuda/kernels/rowwise_arguments.h"

namespace dw::cuda {

// A row whose sum and maximum are block reductions, for spread_of(). Its values are read(column).
template <class Read>
struct SharedRow {
  int64_t width;
  Read read;

  template <class Map>
  [[nodiscard]] DW_INLINE float sum(const Map& map) const {
    float total = 0;
    for (int64_t column = this_thread(); column < width; column += kThreads)
      total += map(read(column));
    return block_sum(total);
  }

  [[nodiscard]] DW_INLINE float max() const {
    float peak = kLowest;
    for (int64_t column = this_thread(); column < width; column += kThreads) {
      peak = greater(peak, read(column));
    }
    return block_max(peak);
  }
};

// Maps one row with a whole block, whatever its types, strides and alignment.
DW_INLINE void map_row(const Rowwise& rowwise) {
  const RowIndex at = rowwise.index_of(this_block());
  __shared__ Array<Values, kMaxTerms> starts;
  if (this_thread() < rowwise.term_count) {
    starts[this_thread()] = rowwise.terms[this_thread()].view.row(at);
  }
  __syncthreads();

  const auto sum_at = [&](Role role, int64_t column) {
    float sum = -0.0F;
    for (int32_t i = 0; i < rowwise.term_count; ++i) {
      const Term& term = rowwise.terms[i];
      if (term.role != role) continue;
      sum = fma(starts[i].at(column * term.view.column_stride), term.factor, sum);
    }
    return sum;
  };
  const auto input_at = [&](int64_t column) { return sum_at(Role::kInput, column); };
  const SharedRow<decltype(input_at)> row{.width = rowwise.width, .read = input_at};
  const Spread spread = spread_of(row, rowwise.width, rowwise.function, rowwise.eps);
  const uint32_t key = rowwise.dropout.noise.key_of(this_block());
  for (int64_t column = this_thread(); column < rowwise.width; column += kThreads) {
    const float input = row.read(column);
    const float kept = rowwise.dropout.apply(apply(rowwise.function, spread, input), key,
                                             static_cast<uint32_t>(column));
    const float result = rowwise.finish(kept, [&](Role role) { return sum_at(role, column); });
    if (rowwise.input_sum) rowwise.input_sum.row(at).set(column, input);
    rowwise.output.row(at).set(column, result);
  }
}

// The share of a thread in a flat grid. Only it can read alternate values.
struct FlatOctet : Octets<1> {};

// The operands of one row, for the vectorized kernels.
class AlignedRow {
 public:
  DW_INLINE AlignedRow(const RowwiseLaunch& launch, uint32_t row)
      : launch_(launch), row_(row), at_(launch.job.index_of(row)) {}

  // Returns a share of the input, which it also stores if the job asks for that.
  template <class Share>
  [[nodiscard]] DW_INLINE Share::Floats input(const Share& share) const {
    const auto values = sum_of(Role::kInput, share);
    if (launch_.job.input_sum) store(launch_.input_sum, share, values);
    return values;
  }

  // Applies dropout, the gain and the shift to a share of the function's result, and stores it.
  template <class Share>
  DW_INLINE void finish(const Share& share, const Share::Floats& values) const {
    const Rowwise& job = launch_.job;
    const auto kept = job.dropout.apply(values, job.dropout.noise.key_of(row_), share.columns());
    store(launch_.output, share, job.finish(kept, [&](Role role) { return sum_of(role, share); }));
  }

 private:
  // The role must have a term.
  template <class Share>
  [[nodiscard]] DW_INLINE Share::Floats sum_of(Role role, const Share& share) const {
    using Floats = Share::Floats;
    const auto number = static_cast<int>(role);
    Floats sum(-0.0F);
    int i = launch_.first_term[number];
    DW_ROLLED
    do {
      const AlignedTerm& term = launch_.terms[i];
      sum = fma(load(term.view, share), Floats(term.factor), sum);
    } while (++i < launch_.first_term[number + 1]);
    return sum;
  }

  template <int kOctets>
  [[nodiscard]] DW_INLINE auto load(const AlignedView& view, const Octets<kOctets>& share) const {
    return share.load(view.row(at_), view.type);
  }

  [[nodiscard]] DW_INLINE auto load(const AlignedView& view, const FlatOctet& octet) const {
    if (!view.is_alternate) return octet.load(view.row(at_), view.type);
    const bool is_odd = !starts_an_octet(view.data);
    const Values evens =
        Values{view.row(at_), view.type}.from((int64_t{2} * octet.first) - (is_odd ? 1 : 0));
    const auto both =
        Octets<2>{.first = 0, .step = kOctet, .end = 2 * kOctet}.load(evens.data, evens.type);
    return FlatOctet::Floats::of(
        [&](int i) { return select(is_odd, both[(2 * i) + 1], both[2 * i]); });
  }

  template <class Share>
  DW_INLINE void store(const AlignedView& view, const Share& share,
                       const Share::Floats& values) const {
    share.store(view.row(at_), view.type, values);
  }

  const RowwiseLaunch& launch_;
  uint32_t row_;
  RowIndex at_;
};

// Applies an element-wise function on a flat grid, with one octet for each thread.
DW_INLINE void map_octet(const RowwiseLaunch& launch) {
  const Rowwise& job = launch.job;
  const uint32_t index = (blockIdx.x * kThreads) + threadIdx.x;
  const uint32_t per_row = static_cast<uint32_t>(job.width) / kOctet;
  if (index / per_row >= static_cast<uint32_t>(job.rows())) return;
  const AlignedRow row(launch, index / per_row);
  const FlatOctet octet{octet_at(static_cast<int>(index % per_row) * kOctet)};
  row.finish(octet, activate(job.function, row.input(octet)));
}

// A row in a team's registers, for spread_of().
template <class Share>
struct HeldRow {
  RowTeam team;
  Share share;
  Share::Floats values;

  template <class Map>
  [[nodiscard]] DW_INLINE float sum(const Map& map) const {
    return team.sum(share, map(values));
  }

  [[nodiscard]] DW_INLINE float max() const { return team.max(share, values); }
};

// Applies a norm or softmax, with one team for each row, which it reads once.
template <int kOctets>
DW_INLINE void map_held_row(const RowwiseLaunch& launch) {
  const Rowwise& job = launch.job;
  const RowTeam team{launch.team_size_log2};
  const int number = (this_block() * team.per_block()) + team.number();
  const bool has_row = number < static_cast<int>(job.rows());
  const auto share = team.share<kOctets>(0, has_row ? static_cast<int>(job.width) : 0);
  const AlignedRow row(launch, static_cast<uint32_t>(number));
  const HeldRow<Octets<kOctets>> held{.team = team, .share = share, .values = row.input(share)};
  const Spread spread = spread_of(held, job.width, job.function, job.eps);
  // An octet at a time, since gains and shifts for the whole share would halve the occupancy.
  DW_UNROLL
  for (int octet = 0; octet < kOctets; ++octet) {
    if (!share.has(octet)) return;
    const auto x = Octets<1>::Floats::of([&](int i) { return held.values[(octet * kOctet) + i]; });
    row.finish(octet_at(share.start_of(octet)), apply_spread(job.function, spread, x));
  }
}

}  // namespace dw::cuda
