// The interface of the CPU attention kernels.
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

// A key head with at least kManyQueries queries, over its new tokens, takes them in blocks.
constexpr int64_t kManyQueries = 16;
constexpr int64_t kBlockQueries = 48;

// Computes attention for one block of a key head's queries, which are numbered token by token.
// `first` is the sequence, the key head and the number of the block's first query.
template <Isa kIsa>
void attend_block(const Attention& attention, const Tokens& tokens, const KvCache& cache,
                  RowIndex first);

}  // namespace dw::cpu
