// The CUDA row-wise kernels, forward and backward. Several ops use them, so every build has them.
#include "cuda/kernels/rowwise.h"
#include "math/backward.h"

namespace dw::cuda {
namespace {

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

// BackwardRow's Team on a GPU: all the threads of a block.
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

}  // namespace

DW_KERNEL(map_rows, Rowwise) { map_row(arguments); }

DW_KERNEL(backward_rows, Backward) {
  run_backward_task(arguments, WholeBlock{arguments.width, arguments.type}, this_block());
}

}  // namespace dw::cuda
