// The teams that run BackwardRow on a GPU: vectorized where the layout allows, and else value by
// value.
#pragma once

#include "cuda/kernels/row_team.h"
#include "cuda/kernels/rowwise_arguments.h"

namespace dw::cuda {

// One column of a row: the `at` of BackwardRow.
struct Column {
  int64_t index;
  Dtype type;

  [[nodiscard]] DW_INLINE uint32_t columns() const { return static_cast<uint32_t>(index); }

  // NOLINTBEGIN(readability-non-const-parameter): Values takes no pointer to const.
  [[nodiscard]] DW_INLINE float load(char* array, int64_t start) const {
    return Values{array, type}.at(start + index);
  }

  DW_INLINE void store(char* array, int64_t start, float value) const {
    Values{array, type}.set(start + index, value);
  }
  // NOLINTEND(readability-non-const-parameter)

  DW_INLINE void add(char* sums, int64_t start, float value, bool is_first) const {
    const Column wide{index, Dtype::kFloat32};
    wide.store(sums, start, is_first ? value : value + wide.load(sums, start));
  }
};

// BackwardRow's Team for any width and alignment: all the threads of a block.
struct WholeBlock {
  int64_t width;
  Dtype type;

  template <class Visit>
  DW_INLINE void each(const Visit& visit) const {
    for (int64_t index = this_thread(); index < width; index += kThreads)
      visit(Column{index, type});
  }

  template <class Value>
  [[nodiscard]] DW_INLINE float sum(const Value& value) const {
    float total = 0;
    each([&](Column at) { total += value(at); });
    return block_sum(total);
  }

  template <class Value>
  [[nodiscard]] DW_INLINE static Value keep(const Value& value) {
    return value;
  }
};

// A task's sums over its rows. Each thread adds up its own rows in shared memory, and the block
// then adds up the teams, always in the same order.
template <int kOctets, int kSumRows>
class TaskSums {
 public:
  using Floats = Octets<kOctets>::Floats;

  DW_INLINE static void clear() {
    DW_UNROLL
    for (int i = 0; i < kSumRows * kCount; ++i) partial()[i][this_thread()] = 0;
  }

  DW_INLINE static void add(int sum_row, const Floats& values) {
    DW_UNROLL
    for (int i = 0; i < kCount; ++i) partial()[(sum_row * kCount) + i][this_thread()] += values[i];
  }

  // Stores the sums of the tile that starts at column `first`. Every thread must call it.
  DW_INLINE static void store(Values sums, int width, int first, RowTeam team) {
    __syncthreads();
    const int columns = lesser(width - first, team.size() * kCount);
    for (int column = this_thread(); column < columns; column += kThreads) {
      const int octet = column / kOctet;  // This inverts RowTeam::share().
      const int rank = octet & (team.size() - 1);
      const int i = ((octet >> team.size_log2) * kOctet) + (column % kOctet);
      DW_UNROLL
      for (int sum_row = 0; sum_row < kSumRows; ++sum_row) {
        float total = 0;
        DW_UNROLL_BY_FOUR
        for (int thread = rank; thread < kThreads; thread += team.size()) {
          total += partial()[(sum_row * kCount) + i][thread];
        }
        sums.set((sum_row * width) + first + column, total);
      }
    }
  }

 private:
  static constexpr int kCount = Octets<kOctets>::kCount;

  DW_INLINE static auto& partial() {
    // The padding spreads the reads of store() over all the banks.
    __shared__ Array<Array<float, kThreads + (kWarpSize / kOctet)>, kSumRows * kCount> sums;
    return sums;
  }
};

// BackwardRow's Team for rows in registers. It is its own `at`, which stands for all the columns of
// this thread.
template <int kOctets, int kSumRows>
struct HoldingTeam {
  using Floats = Octets<kOctets>::Floats;
  static constexpr bool kKeepsMany = true;

  RowTeam team;
  Octets<kOctets> share;
  Dtype type;
  int64_t first_sum;  // where the task's sums start

  template <class Visit>
  DW_INLINE void each(const Visit& visit) const {
    if (share.has(0)) visit(*this);
  }

  template <class Value>
  [[nodiscard]] DW_INLINE float sum(const Value& value) const {
    return team.sum(share, value(*this));
  }

  template <class Value>
  [[nodiscard]] DW_INLINE auto keep(const Value& value) const {
    return [kept = value(*this)](const HoldingTeam&) { return kept; };
  }

  [[nodiscard]] DW_INLINE auto columns() const { return share.columns(); }

  [[nodiscard]] DW_INLINE Floats load(const char* array, int64_t start) const {
    return share.load(array + (start * bytes_of(type)), type);
  }

  DW_INLINE void store(char* array, int64_t start, const Floats& values) const {
    share.store(array + (start * bytes_of(type)), type, values);
  }

  DW_INLINE void add(const char* /*sums*/, int64_t start, const Floats& values,
                     bool /*is_first*/) const {
    TaskSums<kOctets, kSumRows>::add(start == first_sum ? 0 : kSumRows - 1, values);
  }
};

// Calls run(BackwardRow) for this block's tile of a task, whose rows the teams take in turn.
template <int kOctets, int kSumRows, class Run>
DW_INLINE void run_backward_tile(const BackwardLaunch& launch, const Run& run) {
  using Sums = TaskSums<kOctets, kSumRows>;
  using Team = HoldingTeam<kOctets, kSumRows>;
  const Backward& call = launch.call;
  const RowTeam team{launch.team_size_log2};
  const int64_t task = this_block() / launch.tiles;
  const int first_column = this_block() % launch.tiles * team.size() * kOctets * kOctet;
  const auto width = static_cast<int>(call.width);
  const auto share = team.share<kOctets>(first_column, width);
  const int64_t first_sum = task * kSumRows * call.width;
  if (call.sums != nullptr) Sums::clear();

  const int64_t last = lesser(call.rows, (task + 1) * call.rows_per_task);
  DW_ROLLED
  for (int64_t first = task * call.rows_per_task; first < last; first += team.per_block()) {
    const int64_t row = first + team.number();
    Team mine{.team = team, .share = share, .type = call.type, .first_sum = first_sum};
    if (row >= last) mine.share.end = 0;
    run(BackwardRow<Team>(call, mine, task, row));
  }
  if (call.sums == nullptr) return;
  Sums::store(Values{call.sums, Dtype::kFloat32}.from(first_sum), width, first_column, team);
}

}  // namespace dw::cuda
