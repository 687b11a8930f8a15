// The backward pass of row-wise functions: bias, dropout, GELU, layer norm and softmax.
#pragma once

#include "math/activation.h"
#include "math/noise.h"
#include "math/values.h"

namespace dw {

// A backward call: dw_backward, checked.
struct Backward {
  int64_t rows;
  int64_t width;
  int64_t rows_per_task;  // Each task has its own sums, so no result depends on the threads.
  Function function;
  float eps;
  Dropout dropout;
  Dtype type;  // of all but the sums
  char* gradient;
  char* input;
  char* bias;
  char* gain;
  char* carried;
  char* output;
  char* sums;

  [[nodiscard]] DW_INLINE int64_t tasks() const {
    return (rows + rows_per_task - 1) / rows_per_task;
  }
  [[nodiscard]] DW_INLINE int64_t sum_rows() const {
    return function == Function::kLayerNorm ? 2 : 1;
  }
};

// The backward pass of one row.
//
// A Team is the threads that divide the row's columns among them. It has:
//   each(visit), which calls visit(at) for all columns;
//   sum(value), which adds up value(at);
//   keep(value), which returns a function like `value` that may cache its results. Only the
//     last such function is valid, unless the team declares kKeepsMany.
// `at` stands for one column or several, and always comes to the same member of the team. It has
// columns(), load(array, start), store(array, start, value) and add(sums, start, value, is_first).
template <class Team>
class BackwardRow {
 public:
  DW_INLINE BackwardRow(const Backward& call, const Team& team, int64_t task, int64_t row)
      : call_(call),
        team_(team),
        start_(row * call.width),
        sums_(task * call.sum_rows() * call.width),
        key_(call.dropout.noise.key_of(row)),
        is_first_(row == task * call.rows_per_task) {}

  DW_INLINE void run() const {
    if (needs_whole_row(call_.function)) {
      run_whole_row();
    } else {
      run_element_wise();
    }
  }

  DW_INLINE void run_whole_row() const {
    if (call_.function == Function::kLayerNorm) {
      through_norm();
    } else {
      through_softmax();
    }
  }

  DW_INLINE void run_element_wise() const {
    if (call_.function == Function::kGeluTanh) {
      team_.each([&](auto at) { finish(at, gradient(at) * gelu_tanh_slope(input(at))); });
    } else {
      team_.each([&](auto at) { finish(at, gradient(at)); });
    }
  }

 private:
  // A row's values, for norm_spread().
  template <class Value>
  struct Summed {
    const Team& team;
    const Value& value;

    template <class Map>
    [[nodiscard]] DW_INLINE float sum(const Map& map) const {
      return team.sum([&](auto at) { return map(value(at)); });
    }
  };

  template <class Value>
  [[nodiscard]] DW_INLINE auto held(const Value& value) const {
    if constexpr (requires { Team::kKeepsMany; }) {
      return team_.keep(value);
    } else {
      return value;
    }
  }

  template <class At>
  [[nodiscard]] DW_INLINE auto input(At at) const {
    const auto value = at.load(call_.input, start_);
    return call_.bias == nullptr ? value : value + at.load(call_.bias, 0);
  }

  // Returns the incoming gradient, with the dropout mask applied.
  template <class At>
  [[nodiscard]] DW_INLINE auto gradient(At at) const {
    return call_.dropout.apply(at.load(call_.gradient, start_), key_, at.columns());
  }

  template <class At, class F>
  DW_INLINE void store(At at, F value) const {
    if (call_.carried != nullptr) value = value + at.load(call_.carried, start_);
    at.store(call_.output, start_, value);
  }

  // Stores the input's gradient, and adds it to the task's sums for the bias.
  template <class At, class F>
  DW_INLINE void finish(At at, F value) const {
    if (call_.sums != nullptr) at.add(call_.sums, sums_, value, is_first_);
    store(at, value);
  }

  DW_INLINE void through_softmax() const {
    const auto share = held([&](auto at) { return at.load(call_.input, start_); });
    const auto given = team_.keep([&](auto at) { return gradient(at); });
    const float dot = team_.sum([&](auto at) { return given(at) * share(at); });
    team_.each([&](auto at) { at.store(call_.output, start_, (given(at) - dot) * share(at)); });
  }

  // Runs layer norm's backward pass, and adds to the task's sums for the shift and the gain.
  DW_INLINE void through_norm() const {
    const auto x = held([&](auto at) { return input(at); });
    const auto given = held([&](auto at) { return gradient(at); });
    const auto scaled = held([&](auto at) { return given(at) * at.load(call_.gain, 0); });
    const Summed<decltype(x)> row{.team = team_, .value = x};
    const Spread spread = norm_spread(row, call_.width, Function::kLayerNorm, call_.eps);
    const auto count = static_cast<float>(call_.width);
    const float mean = team_.sum(scaled) / count;
    const float slope =
        team_.sum([&](auto at) { return scaled(at) * normalized(spread, x(at)); }) / count;
    team_.each([&](auto at) {
      const auto unit = normalized(spread, x(at));
      if (call_.sums != nullptr) {
        at.add(call_.sums, sums_, given(at), is_first_);
        at.add(call_.sums, sums_ + call_.width, given(at) * unit, is_first_);
      }
      store(at, (scaled(at) - mean - (unit * slope)) * spread.factor);
    });
  }

  const Backward& call_;
  const Team& team_;
  int64_t start_;
  int64_t sums_;
  uint32_t key_;
  bool is_first_;
};

// Runs the backward pass over one task's rows.
template <class Team>
DW_INLINE void run_backward_task(const Backward& call, const Team& team, int64_t task) {
  const int64_t last = lesser(call.rows, (task + 1) * call.rows_per_task);
  for (int64_t row = task * call.rows_per_task; row < last; ++row) {
    BackwardRow<Team>(call, team, task, row).run();
  }
}

}  // namespace dw
