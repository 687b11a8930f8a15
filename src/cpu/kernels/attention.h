// The interface of the CPU attention kernel.
#pragma once

#include "cpu/isa.h"
#include "math/attention.h"

namespace dw::cpu {

// Reduces a head on one thread, for its norm.
struct OneThread {
  template <class Read>
  struct Row {
    int64_t width;
    Read read;

    template <class Map>
    [[nodiscard]] DW_INLINE float sum(const Map& map) const {
      float total = 0;
      for (int64_t column = 0; column < width; ++column) total += map(read(column));
      return total;
    }
  };

  template <class Read>
  DW_INLINE Row<Read> operator()(int64_t width, Read read) const {
    return {width, read};
  }
};

// Computes attention for one query. The KV cache must already hold the new tokens.
template <Isa kIsa>
void attend_query(const Attention& attention, const Tokens& tokens, const KvCache& cache,
                  RowIndex at);

}  // namespace dw::cpu
