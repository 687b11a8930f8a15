// A row whose columns are divided among the threads of a block.
#pragma once

#include "cuda/kernels/device.h"
#include "math/activation.h"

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

// Makes a SharedRow. It is an object, so that attention can pass it to a head's norm.
struct WholeBlockRow {
  template <class Read>
  DW_INLINE SharedRow<Read> operator()(int64_t width, Read read) const {
    return {width, read};
  }
};

}  // namespace dw::cuda
