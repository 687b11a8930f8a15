// The CUDA attention kernel, with one block for each query head of each sequence.
//
// A block fills the part of the KV cache that it reads. So blocks that share a key head write the
// same values there, and none waits for another.
#pragma once

#include "cuda/kernels/device.h"
#include "cuda/kernels/inference_arguments.h"
#include "cuda/kernels/shared_row.h"

namespace dw::cuda {

static_assert(kMaxHeadSize <= kThreads);

// One block's work on its query head. Width is OneValue or FourValues.
template <class Width>
class HeadBlock {
 public:
  DW_INLINE HeadBlock(const Attention& attention, const Tokens& tokens, const KvCache& cache)
      : attention_(attention),
        tokens_(tokens),
        size_(attention.heads.size),
        sequence_(this_block() / attention.heads.queries),
        head_(this_block() % attention.heads.queries),
        group_(this_thread() / (size_ / Width::kCount)),
        groups_(kThreads / (size_ / Width::kCount)),
        column_(this_thread() % (size_ / Width::kCount) * Width::kCount),
        keys_(attention.keys(tokens, cache, key_at(0))),
        values_(attention.values(tokens, cache, key_at(0))) {}

  // Writes this head's part of the KV cache: the old keys and values, if given, and the new ones.
  DW_INLINE void fill(const KvCache& cache) const {
    if (attention_.heads.layout == Layout::kQueriesOnly) return;
    if (cache.old_keys != nullptr && group_ < groups_) {
      copy_past(tokens_.old(cache.old_keys), keys_);
      copy_past(tokens_.old(cache.old_values), values_);
    }
    for (int64_t token = 0; token < tokens_.count; ++token) {
      const NewEntry entry = attention_.entry(tokens_, cache, key_at(token), WholeBlockRow{});
      if (this_thread() < size_) entry.store(this_thread());
    }
  }

  // Computes one token's attention by online softmax: it takes kThreads positions at a time, and
  // rescales the earlier sums when the maximum rises.
  DW_INLINE void attend(int64_t token) const {
    __shared__ Array<float, kMaxHeadSize> query;
    __shared__ Array<float, kThreads> weights;
    const RowIndex at{sequence_, head_, token};
    const Heads& heads = attention_.heads;
    const InputHead asked = attention_.query(tokens_, at, WholeBlockRow{});
    if (this_thread() < size_) query[this_thread()] = asked.at(this_thread()) * heads.scale;
    __syncthreads();  // This also publishes fill()'s writes to the KV cache.

    Floats context{};
    float peak = kLowest;
    float total = 0;  // of this thread's positions
    const Span seen = attention_.seen_by(tokens_, token);
    for (int64_t first = seen.first; first < seen.last; first += kThreads) {
      const int64_t position = first + this_thread();
      const float score = position < seen.last
                              ? tokens_.masked(heads.capped(dot(query, position)), at, position)
                              : minus_infinity();
      const float before = peak;
      peak = greater(peak, block_max(score));
      const float factor = exp(before - peak);
      weights[this_thread()] = exp(score - peak);
      total = (total * factor) + weights[this_thread()];
      __syncthreads();
      add_values(context, factor, weights, first,
                 static_cast<int>(lesser<int64_t>(seen.last - first, kThreads)));
    }
    store(context, share_of(block_sum(total)), attention_.output_of(tokens_, at));
  }

 private:
  using Floats = Array<float, Width::kCount>;

  [[nodiscard]] DW_INLINE RowIndex key_at(int64_t token) const {
    return {sequence_, attention_.heads.key_of(head_), token};
  }

  // Copies this head's old keys or values into the KV cache.
  DW_INLINE void copy_past(const View& old, Values to) const {
    constexpr int kInFlight = 4;
    for (int64_t first = group_; first < tokens_.past; first += int64_t{kInFlight} * groups_) {
      const auto position = [&](int i) {
        return lesser(first + (int64_t{i} * groups_), tokens_.past - 1);
      };
      Array<Floats, kInFlight> loaded{};
      DW_UNROLL
      for (int i = 0; i < kInFlight; ++i)
        loaded[i] = load_floats<Width>(old.row(key_at(position(i))), column_);
      DW_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        Width::store(to.data, to.type, (position(i) * size_) + column_,
                     [&](int lane) { return loaded[i][lane]; });
      }
    }
  }

  [[nodiscard]] DW_INLINE float dot(const Array<float, kMaxHeadSize>& query,
                                    int64_t position) const {
    float sum = 0;
    DW_UNROLL_BY_FOUR
    for (int column = 0; column < size_; column += Width::kCount) {
      const Floats key = load_floats<Width>(keys_, (position * size_) + column);
      DW_UNROLL
      for (int lane = 0; lane < Width::kCount; ++lane)
        sum = fma(key[lane], query[column + lane], sum);
    }
    return sum;
  }

  // Rescales `context` by `factor`, and adds the weighted values of this group's positions.
  DW_INLINE void add_values(Floats& context, float factor, const Array<float, kThreads>& weights,
                            int64_t first, int count) const {
    if (group_ >= groups_) return;
    DW_UNROLL
    for (int lane = 0; lane < Width::kCount; ++lane) context[lane] *= factor;
    DW_UNROLL_BY_FOUR
    for (int i = group_; i < count; i += groups_) {
      const Floats value = load_floats<Width>(values_, ((first + i) * size_) + column_);
      DW_UNROLL
      for (int lane = 0; lane < Width::kCount; ++lane) {
        context[lane] = fma(value[lane], weights[i], context[lane]);
      }
    }
  }

  // Adds up the groups' contexts, and stores the sum times softmax's normalizing factor.
  DW_INLINE void store(const Floats& context, float share, Values output) const {
    __shared__ Array<float, kThreads * Width::kCount> of_groups;
    DW_UNROLL
    for (int lane = 0; lane < Width::kCount; ++lane) {
      of_groups[(this_thread() * Width::kCount) + lane] = context[lane];
    }
    __syncthreads();
    if (this_thread() >= size_) return;
    float sum = 0;
    for (int group = 0; group < groups_; ++group) sum += of_groups[(group * size_) + this_thread()];
    output.set(this_thread(), sum * share);
  }

  const Attention& attention_;
  const Tokens& tokens_;
  int size_;
  int sequence_;
  int head_;
  // Threads form groups that span a head. Each group takes every groups_-th position.
  int group_;
  int groups_;
  int column_;
  Values keys_;
  Values values_;
};

template <class Width>
DW_INLINE void attend(const Attention& attention, const Tokens& tokens, const KvCache& cache) {
  const HeadBlock<Width> block(attention, tokens, cache);
  block.fill(cache);
  for (int64_t token = 0; token < tokens.count; ++token) block.attend(token);
}

// Runs the kernel. It loads four values at a time where sizes and alignment allow.
DW_INLINE void attend(const AttentionLaunch& launch) {
  __shared__ Tokens tokens;
  __shared__ KvCache cache;
  if (this_thread() == 0 && launch.stored_cache == nullptr) {
    tokens = launch.tokens;
    cache = launch.cache;
  } else if (this_thread() == 0) {
    cache = *launch.stored_cache;
    tokens = launch.stored_tokens[cache.tokens];
  }
  __syncthreads();

  const RowIndex old = tokens.old_strides;
  const int64_t counts = launch.attention.heads.size | old.outer | old.middle | old.inner;
  const Dtype type = tokens.cache_type;
  if (counts % FourValues::kCount == 0 &&
      all_fit(Values{cache.keys, type}, Values{cache.values, type}, Values{cache.old_keys, type},
              Values{cache.old_values, type})) {
    attend<FourValues>(launch.attention, tokens, cache);
  } else {
    attend<OneValue>(launch.attention, tokens, cache);
  }
}

}  // namespace dw::cuda
