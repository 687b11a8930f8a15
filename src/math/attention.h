// Attention of a few new tokens to a KV cache: indexing, masks, RoPE and appending to the cache.
#pragma once

#include "math/activation.h"
#include "math/values.h"

namespace dw {

constexpr int kMaxHeadSize = 256;
constexpr int kMaxLayers = 128;

// The attention heads: dw_heads, checked.
struct Heads {
  int32_t queries;
  int32_t keys;
  int32_t size;
  float scale;

  // Returns the key head that a query head uses, as in grouped-query attention (GQA).
  [[nodiscard]] DW_INLINE int32_t key_of(int32_t query) const { return query / (queries / keys); }
  [[nodiscard]] DW_INLINE int64_t input_width() const {
    return static_cast<int64_t>(queries + (2 * keys)) * size;
  }
};

// The new tokens, with their mask and RoPE tables: dw_tokens, checked.
struct Tokens {
  int64_t batch;
  int64_t count;
  int64_t past;
  bool is_causal;
  Dtype cache_type;
  View mask;
  View cos;
  View sin;
  View old_keys;
  View old_values;

  [[nodiscard]] DW_INLINE int64_t rows() const { return batch * count; }

  // Returns how many positions a new token attends to.
  [[nodiscard]] DW_INLINE int64_t reach(int64_t token) const {
    return past + (is_causal ? token + 1 : count);
  }

  // Applies the attention mask, which is additive or boolean, to one score.
  [[nodiscard]] DW_INLINE float masked(float score, RowIndex query, int64_t position) const {
    if (!mask) return score;
    const float value = mask.row(query).at(position * mask.column_stride);
    if (mask.values.type != Dtype::kBool) return score + value;
    return value == 0 ? minus_infinity() : score;
  }
};

// One layer's KV cache. Each array is [batch, key heads, capacity, head size].
struct KvCache {
  char* keys;
  char* values;
  int64_t capacity;
};

// One layer's attention: what differs between layers, but not from one step to the next.
// A RowIndex here is (sequence, head, new token).
struct Attention {
  Heads heads;
  Values input;
  Values output;

  // Returns one column of a query, with RoPE and the scale applied.
  [[nodiscard]] DW_INLINE float query(const Tokens& tokens, RowIndex at, int32_t column) const {
    return with_rope(tokens, at, column) * heads.scale;
  }

  // Appends one column of a new token's key, with RoPE applied, and of its value to the KV cache.
  DW_INLINE void store(const Tokens& tokens, const KvCache& cache, RowIndex at,
                       int32_t column) const {
    const int64_t index = ((tokens.past + at.inner) * heads.size) + column;
    const RowIndex key{at.outer, heads.queries + at.middle, at.inner};
    const RowIndex value{at.outer, key.middle + heads.keys, at.inner};
    keys(tokens, cache, at).set(index, with_rope(tokens, key, column));
    values(tokens, cache, at).set(index, input_of(tokens, value).at(column));
  }

  [[nodiscard]] DW_INLINE Values keys(const Tokens& tokens, const KvCache& cache,
                                      RowIndex at) const {
    return Values{cache.keys, tokens.cache_type}.from(start_in(cache, at));
  }

  [[nodiscard]] DW_INLINE Values values(const Tokens& tokens, const KvCache& cache,
                                        RowIndex at) const {
    return Values{cache.values, tokens.cache_type}.from(start_in(cache, at));
  }

  [[nodiscard]] DW_INLINE Values output_of(const Tokens& tokens, RowIndex at) const {
    return output.from(((row_of(tokens, at) * heads.queries) + at.middle) * heads.size);
  }

 private:
  DW_INLINE static int64_t row_of(const Tokens& tokens, RowIndex at) {
    return (at.outer * tokens.count) + at.inner;
  }

  [[nodiscard]] DW_INLINE int64_t start_in(const KvCache& cache, RowIndex at) const {
    return ((at.outer * heads.keys) + at.middle) * cache.capacity * heads.size;
  }

  [[nodiscard]] DW_INLINE Values input_of(const Tokens& tokens, RowIndex at) const {
    return input.from((row_of(tokens, at) * heads.input_width()) + (at.middle * heads.size));
  }

  // Returns one column of an input head, with RoPE (rotary position embedding) if there are tables.
  [[nodiscard]] DW_INLINE float with_rope(const Tokens& tokens, RowIndex at, int32_t column) const {
    const Values head = input_of(tokens, at);
    if (!tokens.cos) return head.at(column);
    const int32_t half = heads.size / 2;
    const float partner = column < half ? -head.at(column + half) : head.at(column - half);
    const RowIndex token{at.outer, 0, at.inner};
    return (head.at(column) * tokens.cos.row(token).at(column)) +
           (partner * tokens.sin.row(token).at(column));
  }
};

}  // namespace dw
