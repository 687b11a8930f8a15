// Attention of new tokens to a KV cache: indexing, masks, RoPE and appending to the cache.
#pragma once

#include "math/activation.h"
#include "math/norm.h"
#include "math/values.h"

namespace dw {

constexpr int kMaxHeadSize = 256;

// The order of the heads in a token's input, numbered as in deepwheel.h.
enum class Layout : uint8_t { kApart, kByHead, kQueriesOnly };

enum class HeadKind : uint8_t { kQuery, kKey, kValue };

// The attention heads: dw_heads, checked.
struct Heads {
  int32_t queries;
  int32_t keys;
  int32_t size;
  int32_t window;
  float scale;
  float soft_cap;
  Layout layout;
  bool rotates_pairs;
  Norm query_norm;
  Norm key_norm;

  // Returns the key head that a query head uses, as in grouped-query attention (GQA).
  [[nodiscard]] DW_INLINE int32_t key_of(int32_t query) const { return query / (queries / keys); }

  [[nodiscard]] DW_INLINE int64_t output_width() const { return int64_t{queries} * size; }

  [[nodiscard]] DW_INLINE int64_t input_width() const {
    return output_width() + (layout == Layout::kQueriesOnly ? 0 : int64_t{2} * keys * size);
  }

  // Returns the column of a token's input at which a head starts.
  [[nodiscard]] DW_INLINE int64_t start_of(HeadKind kind, int64_t head) const {
    const auto number = static_cast<int64_t>(kind);
    if (layout == Layout::kByHead) return ((3 * head) + number) * size;
    return (head + (number == 0 ? 0 : queries + ((number - 1) * keys))) * size;
  }

  // Applies the soft cap to a score. tanh(x) is 1 - 2 / (exp(2x) + 1).
  template <class F>
  [[nodiscard]] DW_INLINE F capped(F score) const {
    if (soft_cap == 0) return score;
    return F(soft_cap) * (F(1.0F) - (F(2.0F) / (exp(F(2.0F) * score / F(soft_cap)) + F(1.0F))));
  }
};

// The new tokens, with their mask and RoPE tables: dw_tokens, checked.
struct Tokens {
  int64_t batch;
  int64_t count;
  int64_t past;
  int32_t rotary_size;
  bool is_causal;
  Dtype cache_type;
  View mask;
  View cos;
  View sin;
  RowIndex old_strides;

  [[nodiscard]] DW_INLINE int64_t rows() const { return batch * count; }

  // Returns a view of a KvCache's old keys or values.
  // NOLINTNEXTLINE(readability-non-const-parameter): Values takes no pointer to const.
  [[nodiscard]] DW_INLINE View old(char* data) const {
    return {.values = {data, cache_type}, .strides = old_strides, .column_stride = 1};
  }

  // Applies a value of the attention mask, which is additive or boolean, to its score.
  template <class F>
  [[nodiscard]] DW_INLINE F masked_by(F value, F score) const {
    if (mask.values.type != Dtype::kBool) return score + value;
    return select(value == F(0.0F), F(minus_infinity()), score);
  }

  [[nodiscard]] DW_INLINE float masked(float score, RowIndex query, int64_t position) const {
    return mask ? masked_by(mask.row(query).at(position * mask.column_stride), score) : score;
  }
};

// One layer's KV cache: dw_kv_cache, checked.
struct KvCache {
  char* keys;
  char* values;
  int64_t capacity;
  char* old_keys;
  char* old_values;
  int64_t tokens;
};

// A new token's query or key, read through its norm and RoPE (rotary position embedding).
struct InputHead {
  Values input;
  Norm norm;
  Spread spread;
  Values cos;
  Values sin;
  int32_t rotary_size;
  bool rotates_pairs;

  [[nodiscard]] DW_INLINE float at(int32_t column) const {
    if (column >= rotary_size) return normed(column);
    const int32_t distance = rotates_pairs ? 1 : rotary_size / 2;
    const bool is_first = rotates_pairs ? column % 2 == 0 : column < distance;
    const float partner = is_first ? -normed(column + distance) : normed(column - distance);
    const int32_t angle = rotates_pairs ? column / 2 : column;
    return (normed(column) * cos.at(angle)) + (partner * sin.at(angle));
  }

 private:
  [[nodiscard]] DW_INLINE float normed(int32_t column) const {
    const float x = input.at(column);
    if (!norm.gain) return x;
    return norm.apply(spread, x, norm.gain.at(column), norm.shift ? norm.shift.at(column) : 0);
  }
};

// A new token's key and value for one head, with their places in the KV cache.
struct NewEntry {
  InputHead key;
  Values value;
  Values key_place;
  Values value_place;

  DW_INLINE void store(int32_t column) const {
    const float own_value = value.at(column);  // Its load then overlaps the key's.
    key_place.set(column, key.at(column));
    value_place.set(column, own_value);
  }
};

// A range of positions, from `first` up to `last`.
struct Span {
  int64_t first;
  int64_t last;
};

// One layer's attention: what differs between layers, but not from one run to the next.
// A RowIndex here is (sequence, head, new token). make_row(width, read) gives a row that
// norm_spread() can reduce.
struct Attention {
  Heads heads;
  Values input;
  Values output;

  // Returns the positions that a new token attends to.
  [[nodiscard]] DW_INLINE Span seen_by(const Tokens& tokens, int64_t token) const {
    const int64_t appended = tokens.is_causal ? token + 1 : tokens.count;
    const int64_t last = tokens.past + (heads.layout == Layout::kQueriesOnly ? 0 : appended);
    return {.first = heads.window == 0 ? 0 : greater<int64_t>(last - heads.window, 0),
            .last = last};
  }

  template <class MakeRow>
  [[nodiscard]] DW_INLINE InputHead query(const Tokens& tokens, RowIndex at,
                                          const MakeRow& make_row) const {
    return head(tokens, at, input_of(tokens, at, HeadKind::kQuery), heads.query_norm, make_row);
  }

  template <class MakeRow>
  [[nodiscard]] DW_INLINE NewEntry entry(const Tokens& tokens, const KvCache& cache, RowIndex at,
                                         const MakeRow& make_row) const {
    const int64_t index = (tokens.past + at.inner) * heads.size;
    return {.key = head(tokens, at, input_of(tokens, at, HeadKind::kKey), heads.key_norm, make_row),
            .value = input_of(tokens, at, HeadKind::kValue),
            .key_place = keys(tokens, cache, at).from(index),
            .value_place = values(tokens, cache, at).from(index)};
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

  [[nodiscard]] DW_INLINE Values input_of(const Tokens& tokens, RowIndex at, HeadKind kind) const {
    return input.from((row_of(tokens, at) * heads.input_width()) + heads.start_of(kind, at.middle));
  }

  template <class MakeRow>
  [[nodiscard]] DW_INLINE InputHead head(const Tokens& tokens, RowIndex at, Values own,
                                         const Norm& norm, const MakeRow& make_row) const {
    const auto row = make_row(heads.size, [&](int64_t column) { return own.at(column); });
    const RowIndex token{at.outer, 0, at.inner};
    return {.input = own,
            .norm = norm,
            .spread = norm.gain ? norm_spread(row, heads.size, norm.function, norm.eps) : Spread{},
            .cos = tokens.cos.row(token),
            .sin = tokens.sin.row(token),
            .rotary_size = tokens.rotary_size,
            .rotates_pairs = heads.rotates_pairs};
  }
};

}  // namespace dw
