// The CPU kernel for the backward pass of row-wise functions.
#include "cpu/kernels/rowwise.h"
#include "cpu/kernels/wide.h"

namespace dw::cpu {
namespace {

// The columns of one block: the `at` of BackwardRow.
template <class Format, class Extent>
struct Columns {
  int64_t index;
  Extent extent;

  [[nodiscard]] DW_INLINE WideBits columns() const { return columns_from(index); }

  [[nodiscard]] DW_INLINE Wide load(const char* array, int64_t start) const {
    return load_row(Format{}, array, start + index, extent);
  }

  DW_INLINE void store(char* array, int64_t start, Wide values) const {
    store_row(Format{}, array, start + index, extent, values);
  }

  DW_INLINE void add(char* sums, int64_t start, Wide values, bool is_first) const {
    if (!is_first) values = values + extent.load(Float32{}, sums, start + index);
    extent.store(Float32{}, sums, start + index, values.vectors);
  }
};

// BackwardRow's Team on a CPU: one thread, which takes a block at a time.
template <class Format>
struct OneThread {
  int64_t width;
  KeptRow* kept;

  template <class Visit>
  DW_INLINE void each(const Visit& visit) const {
    for_each_block(width, by_block(visit));
  }

  template <class Value>
  [[nodiscard]] DW_INLINE float sum(const Value& value) const {
    return sum_blocks(width, by_block(value));
  }

  template <class Value>
  [[nodiscard]] DW_INLINE auto keep(const Value& value) const {
    return
        [read = kept->keep(width, by_block(value))](auto at) { return read(at.index, at.extent); };
  }

  template <class Visit>
  DW_INLINE static auto by_block(Visit visit) {
    return [visit](int64_t index, auto extent) {
      return visit(Columns<Format, decltype(extent)>{index, extent});
    };
  }
};

template <class Format>
// Runs one task. `call` is a copy, so that no store can alias it.
DW_FLATTEN void run_task(const Backward call, int64_t task) {
  KeptRow kept;  // NOLINT(*-member-init)
  run_backward_task(call, OneThread<Format>{call.width, &kept}, task);
}

}  // namespace

template <>
void backward_task<kThisIsa>(const Backward& call, int64_t task) {
  if (call.type == Dtype::kBfloat16) {
    run_task<QuickBfloat16>(call, task);
  } else {
    (call.type == Dtype::kFloat16 ? run_task<Float16> : run_task<Float32>)(call, task);
  }
}

}  // namespace dw::cpu
