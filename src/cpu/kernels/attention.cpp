// The CPU attention kernel. It uses online softmax, over one chunk of the KV cache at a time.
#include "cpu/kernels/attention.h"

#include "cpu/kernels/dots.h"

namespace dw::cpu {
namespace {

constexpr int64_t kChunk = 256;

using Head = std::array<float, kMaxHeadSize>;
using Scores = std::array<float, kChunk>;

// The state of an online softmax: the running maximum, and the sum of exponentials.
struct Softmax {
  float peak = kLowest;
  float total = 0;

  // Replaces each score by exp(score - maximum), and returns the factor that rescales earlier
  // chunks' sums to the new maximum.
  DW_INLINE float weigh(Scores& scores, size_t count) {
    const float before = peak;
    Floats peaks(peak);
    for (size_t i = 0; i < count; i += kLanes)
      peaks = greater(peaks, Floats::load_unaligned(&scores[i]));
    peak = xsimd::reduce_max(peaks);
    Floats sums(0.0F);
    for (size_t i = 0; i < count; i += kLanes) {
      const Floats weights = xsimd::exp(Floats::load_unaligned(&scores[i]) - peak);
      weights.store_unaligned(&scores[i]);
      sums += weights;
    }
    const float factor = dw::exp(before - peak);
    total = (total * factor) + xsimd::reduce_add(sums);
    return factor;
  }
};

// Adds the weighted rows of `values` to `context`. Weights past the last position must be zeros.
template <class Format>
DW_FLATTEN void add_values(Head& context, const Scores& weights, const Rows values) {
  for (int64_t step = 0; step < values.steps(); ++step) {
    const Block weight = per_vector([&](size_t stream) {
      return Floats(weights[static_cast<size_t>(values.index(stream, step))]);
    });
    values.read_step<Format>(step, [&](int64_t column, const auto& load) {
      Floats sum = Floats::load_unaligned(context.data() + column);
      DW_UNROLL
      for (size_t i = 0; i < kBlockVectors; ++i) sum = xsimd::fma(load(i), weight[i], sum);
      sum.store_unaligned(context.data() + column);
    });
  }
}

}  // namespace

template <>
void attend_query<kThisIsa>(const Attention& attention, const Tokens& tokens, const KvCache& cache,
                            RowIndex at) {
  const int32_t size = attention.heads.size;
  const RowIndex key{at.outer, attention.heads.key_of(static_cast<int32_t>(at.middle)), 0};
  const InputHead asked = attention.query(tokens, at, OneThread{});
  Head query{};
  DW_ONE_BY_ONE
  for (int32_t i = 0; i < size; ++i) {
    query[static_cast<size_t>(i)] = asked.at(i) * attention.heads.scale;
  }

  Head context{};
  Softmax softmax;
  const Span seen = attention.seen_by(tokens, at.inner);
  for (int64_t first = seen.first; first < seen.last; first += kChunk) {
    const int64_t count = lesser(kChunk, seen.last - first);
    const Values keys = attention.keys(tokens, cache, key).from(first * size);
    const Values values = attention.values(tokens, cache, key).from(first * size);
    Scores scores{};
    dot_all(keys.type, {.rows = {.data = keys.data, .count = count, .width = size},
                        .inputs = query.data(),
                        .input_count = 1,
                        .input_stride = 0,
                        .sums = scores.data(),
                        .sum_stride = 0});
    const int64_t padded = divide_up(count, 16) * 16;
    for (int64_t i = count; i < padded; ++i) scores[static_cast<size_t>(i)] = minus_infinity();
    const bool is_adjusted = tokens.mask || attention.heads.soft_cap != 0;
    for (int64_t i = 0; is_adjusted && i < count; ++i) {
      float& score = scores[static_cast<size_t>(i)];
      score = tokens.masked(attention.heads.capped(score), at, first + i);
    }
    const float factor = softmax.weigh(scores, static_cast<size_t>(padded));
    for (int32_t i = 0; i < size; ++i) context[static_cast<size_t>(i)] *= factor;
    with_format<false>(values.type, [&](auto format) {
      add_values<decltype(format)>(context, scores,
                                   {.data = values.data, .count = count, .width = size});
    });
  }

  const Values output = attention.output_of(tokens, at);
  const float share = share_of(softmax.total);
  for (int32_t i = 0; i < size; ++i) output.set(i, context[static_cast<size_t>(i)] * share);
}

}  // namespace dw::cpu
