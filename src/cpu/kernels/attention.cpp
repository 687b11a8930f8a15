// The CPU attention kernels. They use online softmax, over one chunk of the KV cache at a time.
#include "cpu/kernels/attention.h"

#include <span>

#include "cpu/kernels/dots.h"
#include "cpu/kernels/panels.h"

namespace dw::cpu {
namespace {

constexpr int64_t kChunk = kPanelDepth;
static_assert(kMaxHeadSize <= kPanelDepth && kMaxHeadSize % kPanelWidth == 0);

// A chunk of one key head's KV cache.
struct Chunk {
  int64_t first;
  int64_t count;
  Values keys;
  Values values;

  // Returns a position's index in the chunk, or that of the nearer end.
  [[nodiscard]] DW_INLINE int64_t nearest(int64_t position) const {
    return lesser(greater<int64_t>(position - first, 0), count);
  }
};

DW_INLINE void fill(float* first, const float* last, float value) {
  while (first < last) *first++ = value;
}

// One query, with its scores for the current chunk and the state of its online softmax. The arrays
// have room for whole panels.
class Query {
 public:
  Query() = default;

  DW_INLINE Query(const Attention& attention, const Tokens& tokens, RowIndex at, float* columns,
                  float* scores, float* context)
      : attention_(&attention),
        tokens_(&tokens),
        at_(at),
        seen_(attention.seen_by(tokens, at.inner)),
        scores_(scores),
        context_(context) {
    const InputHead asked = attention.query(tokens, at, OneThread{});
    const int32_t size = attention.heads.size;
    DW_ONE_BY_ONE
    for (int32_t i = 0; i < size; ++i) columns[i] = asked.at(i) * attention.heads.scale;
    fill(columns + size, columns + padded_size(), 0.0F);
    fill(context, context + padded_size(), 0.0F);
  }

  [[nodiscard]] DW_INLINE Span seen() const { return seen_; }

  // Turns the chunk's scores into weights, and rescales the context so far to the new maximum.
  // Weights are zeros at positions that it does not see, and on to the end of a panel.
  DW_INLINE void weigh(const Chunk& chunk) {
    const int64_t first = chunk.nearest(seen_.first);
    const int64_t last = chunk.nearest(seen_.last);
    const int64_t end = divide_up(last, kLanes) * kLanes;
    fill(scores_ + last, scores_ + (divide_up(chunk.count, kPanelWidth) * kPanelWidth), 0.0F);
    adjust(chunk.first, last);
    fill(scores_, scores_ + first, minus_infinity());
    fill(scores_ + last, scores_ + end, minus_infinity());

    const float before = peak_;
    Floats peaks(peak_);
    for (int64_t i = 0; i < end; i += kLanes) peaks = greater(peaks, score_at(i));
    peak_ = xsimd::reduce_max(peaks);
    Floats sums(0.0F);
    for (int64_t i = 0; i < end; i += kLanes) {
      const Floats weights = xsimd::exp(score_at(i) - peak_);
      weights.store_unaligned(scores_ + i);
      sums += weights;
    }
    const float factor = dw::exp(before - peak_);
    total_ = (total_ * factor) + xsimd::reduce_add(sums);
    for (int32_t i = 0; i < attention_->heads.size; ++i) context_[i] *= factor;
  }

  DW_INLINE void finish() const {
    const Values output = attention_->output_of(*tokens_, at_);
    const float share = share_of(total_);
    for (int32_t i = 0; i < attention_->heads.size; ++i) output.set(i, context_[i] * share);
  }

 private:
  [[nodiscard]] DW_INLINE int64_t padded_size() const {
    return divide_up(attention_->heads.size, kPanelWidth) * kPanelWidth;
  }

  [[nodiscard]] DW_INLINE Floats score_at(int64_t index) const {
    return Floats::load_unaligned(scores_ + index);
  }

  // Applies the soft cap and the mask to the scores of `count` positions from `first`.
  DW_INLINE void adjust(int64_t first, int64_t count) const {
    const Heads& heads = attention_->heads;
    for (int64_t i = 0; heads.soft_cap != 0 && i < count; i += kLanes) {
      heads.capped(score_at(i)).store_unaligned(scores_ + i);
    }
    const View& mask = tokens_->mask;
    if (!mask) return;
    int64_t i = 0;
    if (mask.column_stride == 1) {
      const Values row = mask.row(at_).from(first);
      with_format<true>(row.type == Dtype::kBool ? Dtype::kInt8 : row.type, [&](auto format) {
        for (; i + kLanes <= count; i += kLanes) {
          const Floats given = format.load_vector(row.from(i).data);
          tokens_->masked_by(given, score_at(i)).store_unaligned(scores_ + i);
        }
      });
    }
    for (; i < count; ++i) scores_[i] = tokens_->masked(scores_[i], at_, first + i);
  }

  const Attention* attention_ = nullptr;
  const Tokens* tokens_ = nullptr;
  RowIndex at_{};
  Span seen_{};
  float* scores_ = nullptr;
  float* context_ = nullptr;
  float peak_ = kLowest;
  float total_ = 0;
};

// Calls use(chunk) for each chunk of a span of one key head's KV cache.
template <class Use>
DW_INLINE void for_each_chunk(const Attention& attention, const Tokens& tokens,
                              const KvCache& cache, RowIndex key, Span span, const Use& use) {
  for (int64_t first = span.first; first < span.last; first += kChunk) {
    const int64_t offset = first * attention.heads.size;
    use(Chunk{.first = first,
              .count = lesser(kChunk, span.last - first),
              .keys = attention.keys(tokens, cache, key).from(offset),
              .values = attention.values(tokens, cache, key).from(offset)});
  }
}

// Adds the weighted rows of `values` to `context`. Weights past the last position must be zeros.
template <class Format>
DW_FLATTEN void add_values(float* context, const float* weights, const Rows values) {
  for (int64_t step = 0; step < values.steps(); ++step) {
    const Block weight =
        per_vector([&](size_t stream) { return Floats(weights[values.index(stream, step)]); });
    values.read_step<Format>(step, [&](int64_t column, const auto& load) {
      Floats sum = Floats::load_unaligned(context + column);
      DW_UNROLL
      for (size_t i = 0; i < kBlockVectors; ++i) sum = xsimd::fma(load(i), weight[i], sum);
      sum.store_unaligned(context + column);
    });
  }
}

// The arrays of kRows queries.
template <int64_t kRows>
struct Arrays {  // NOLINT(*-member-init): only what was written is read.
  alignas(64) std::array<float, kRows * kMaxHeadSize> columns;
  alignas(64) std::array<float, kRows * kChunk> scores;
  alignas(64) std::array<float, kRows * kMaxHeadSize> context;
};

}  // namespace

template <>
void attend_query<kThisIsa>(const Attention& attention, const Tokens& tokens, const KvCache& cache,
                            RowIndex at) {
  const int32_t size = attention.heads.size;
  const RowIndex key{at.outer, attention.heads.key_of(static_cast<int32_t>(at.middle)), 0};
  Arrays<1> own;  // NOLINT(*-member-init)
  Query query(attention, tokens, at, own.columns.data(), own.scores.data(), own.context.data());
  for_each_chunk(attention, tokens, cache, key, query.seen(), [&](const Chunk& chunk) {
    dot_all(chunk.keys.type,
            {.rows = {.data = chunk.keys.data, .count = chunk.count, .width = size},
             .inputs = own.columns.data(),
             .input_count = 1,
             .input_stride = 0,
             .sums = own.scores.data(),
             .sum_stride = 0});
    query.weigh(chunk);
    with_format<false>(chunk.values.type, [&](auto format) {
      add_values<decltype(format)>(
          own.context.data(), own.scores.data(),
          {.data = chunk.values.data, .count = chunk.count, .width = size});
    });
  });
  query.finish();
}

template <>
DW_FLATTEN void attend_block<kThisIsa>(const Attention& attention, const Tokens& tokens,
                                       const KvCache& cache, RowIndex first) {
  const int64_t size = attention.heads.size;
  const int64_t group = attention.heads.queries / attention.heads.keys;
  const int64_t count = lesser(kBlockQueries, (group * tokens.count) - first.inner);
  const int64_t stride = divide_up(size, kPanelWidth) * kPanelWidth;
  Arrays<kBlockQueries> own;  // NOLINT(*-member-init)
  const FloatRows columns{.data = own.columns.data(), .stride = stride};
  const FloatRows scores{.data = own.scores.data(), .stride = kChunk};
  const FloatRows context{.data = own.context.data(), .stride = stride};
  std::array<Query, kBlockQueries> all;
  const std::span queries(all.data(), static_cast<size_t>(count));
  for (int64_t row = 0; row < count; ++row) {
    const int64_t index = first.inner + row;
    const RowIndex at{first.outer, (first.middle * group) + (index % group), index / group};
    queries[static_cast<size_t>(row)] =
        Query(attention, tokens, at, columns.row(row), scores.row(row), context.row(row));
  }

  Panel panel;  // NOLINT(*-member-init)
  const Span seen{.first = queries.front().seen().first, .last = queries.back().seen().last};
  for_each_chunk(attention, tokens, cache, first, seen, [&](const Chunk& chunk) {
    for (int64_t position = 0; position < chunk.count; position += kPanelWidth) {
      panel.fill_transposed({.values = chunk.keys.from(position * size),
                             .height = lesser(kPanelWidth, chunk.count - position),
                             .width = size,
                             .stride = size});
      panel.multiply(columns, count, scores.from(position), /*adds=*/false, [] {});
    }
    for (Query& query : queries) query.weigh(chunk);
    for (int64_t column = 0; column < size; column += kPanelWidth) {
      panel.fill({.values = chunk.values.from(column),
                  .height = chunk.count,
                  .width = lesser(kPanelWidth, size - column),
                  .stride = size});
      panel.multiply(scores, count, context.from(column), /*adds=*/true, [] {});
    }
  });
  for (const Query& query : queries) query.finish();
}

}  // namespace dw::cpu
