// The CUDA attention kernel. A block takes one query, and a part of its positions if they are many.
//
// A block appends the new keys and values that it reads. So blocks that share a key head write the
// same values there, and none waits for another. The last of a query's blocks adds up their parts.
#pragma once

#include "cuda/kernels/inference_arguments.h"
#include "cuda/kernels/overlap.h"
#include "cuda/kernels/pieces.h"
#include "cuda/kernels/softmax_sums.h"

namespace dw::cuda {

static_assert(kMaxHeadSize <= kThreads);

// A row whose sum is a warp reduction, for a head's norm. Its values are read(column).
template <class Read>
struct WarpRow {
  int width;
  Read read;

  template <class Map>
  [[nodiscard]] DW_INLINE float sum(const Map& map) const {
    float total = 0;
    DW_ROLLED
    for (int column = this_lane(); column < width; column += kWarpSize) total += map(read(column));
    return warp_reduce(total, [](float a, float b) { return a + b; });
  }
};

// One key head's keys and values, at a thread's columns.
struct CachedRows {
  Values keys;
  char* values;
  int64_t stride;  // in bytes

  [[nodiscard]] DW_INLINE Values key(int position) const {
    return {keys.data + (position * stride), keys.type};
  }

  [[nodiscard]] DW_INLINE Values value(int position) const {
    return {values + (position * stride), keys.type};
  }
};

// One block's work. Its threads form groups that span a head, and each group takes its own
// positions with its own online softmax. A token waits for each instruction here, so whatever can
// is worked out before the last kernel has ended.
class HeadBlock {
 public:
  DW_INLINE HeadBlock(const AttentionLaunch& launch, const Tokens& tokens, const KvCache& cache)
      : attention_(launch.attention), parts_(launch.parts), tokens_(tokens), cache_(cache) {
    const Heads& heads = attention_.heads;
    const auto count = static_cast<int>(tokens.count);
    const int query = this_block() / parts_.count;
    at_ = {query / count / heads.queries, query / count % heads.queries, query % count};
    key_ = {at_.outer, heads.key_of(static_cast<int32_t>(at_.middle)), 0};
    while (kPieceSize << group_bits_ < heads.size) ++group_bits_;
    column_ = (this_thread() & ((1 << group_bits_) - 1)) * kPieceSize;

    const Span seen = attention_.seen_by(tokens, at_.inner);
    const auto length = static_cast<int>(seen.last - seen.first);
    const int each = greater(kLeastPerGroup * groups(), (length + parts_.count - 1) / parts_.count);
    used_parts_ = greater(1, (length + each - 1) / each);
    first_ = static_cast<int>(seen.first) + lesser(part() * each, length);
    last_ = lesser(first_ + each, static_cast<int>(seen.last));

    const int64_t bytes = bytes_of(tokens.cache_type);
    cached_ = {.keys = attention_.keys(tokens, cache, key_).from(column_),
               .values = attention_.values(tokens, cache, key_).from(column_).data,
               .stride = heads.size * bytes};
    if (cache.old_keys == nullptr || heads.layout == Layout::kQueriesOnly) return;
    old_count_ = static_cast<int>(tokens.past);
    old_ = {.keys = tokens.old(cache.old_keys).row(key_).from(column_),
            .values = tokens.old(cache.old_values).row(key_).from(column_).data,
            .stride = tokens.old_strides.inner * bytes};
  }

  DW_INLINE void run() const {
    with_piece([&]<class Piece> { copy_past<Piece>(); });
    if (part() >= used_parts_) return;
    const int64_t past_values = (lesser<int64_t>(last_, tokens_.past) - first_) * size();
    if (old_count_ == 0) {
      prefetch(cached_.key(first_).from(-column_), past_values);
      prefetch(cached_.value(first_).from(-column_), past_values);
    }
    const Values mask = tokens_.mask.row(at_);
    const Values output = attention_.output_of(tokens_, at_);
    wait_for_last_kernel();
    Partial partial{.query = append_and_ask()};
    with_piece([&]<class Piece> {
      DW_ROLLED
      for (int first = first_; first < last_; first += Piece::kInFlight * groups()) {
        add_positions<Piece>(first + (group() * Piece::kInFlight), mask, partial);
      }
    });
    const int own = lesser(this_thread(), size() - 1);
    SoftmaxSum sum = add_up_groups(partial, own);
    if (used_parts_ > 1 && !add_up_parts(parts_, used_parts_, size(), own, sum)) return;
    if (this_thread() < size()) output.set(own, sum.context * share_of(sum.total));
  }

 private:
  using Floats = Array<float, kPieceSize>;

  // With fewer positions for each group, adding up parts takes longer than they save.
  static constexpr int kLeastPerGroup = 8;

  // A thread's columns of the query and of its group's context, and that group's softmax so far.
  struct Partial {
    Floats query;
    Floats context{};
    float peak = kLowest;
    float total = 0;

    DW_INLINE void raise_peak(float higher) {
      const float factor = exp(peak - higher);
      peak = higher;
      total *= factor;
      DW_UNROLL
      for (int i = 0; i < kPieceSize; ++i) context[i] *= factor;
    }
  };

  [[nodiscard]] DW_INLINE int size() const { return attention_.heads.size; }
  [[nodiscard]] DW_INLINE int part() const { return this_block() % parts_.count; }
  [[nodiscard]] DW_INLINE int groups() const { return kThreads >> group_bits_; }
  [[nodiscard]] DW_INLINE int group() const { return this_thread() >> group_bits_; }

  // Calls use<Piece>(), with 128-bit loads where sizes and alignment allow.
  template <class Use>
  DW_INLINE void with_piece(const Use& use) const {
    const auto bits = [](const CachedRows& rows) {
      return reinterpret_cast<int64_t>(rows.keys.data) | reinterpret_cast<int64_t>(rows.values) |
             rows.stride;
    };
    if (size() % kPieceSize != 0 || (bits(cached_) | bits(old_)) % 16 != 0) {
      use.template operator()<AnyPiece>();
    } else if (cached_.keys.type == Dtype::kFloat16) {
      use.template operator()<AlignedPiece<Dtype::kFloat16>>();
    } else if (cached_.keys.type == Dtype::kBfloat16) {
      use.template operator()<AlignedPiece<Dtype::kBfloat16>>();
    } else {
      use.template operator()<AlignedPiece<Dtype::kFloat32>>();
    }
  }

  // Copies a share of the old keys and values into the KV cache. All blocks of a key head share it,
  // and so all read those positions from the old.
  template <class Piece>
  DW_INLINE void copy_past() const {
    const Heads& heads = attention_.heads;
    const int count = size() - column_;
    if (old_count_ == 0 || count <= 0) return;
    const int sharers = heads.queries / heads.keys * static_cast<int>(tokens_.count) * parts_.count;
    DW_ROLLED
    for (int64_t position = (int64_t{this_block() % sharers} * groups()) + group();
         position < old_count_; position += int64_t{sharers} * groups()) {
      const auto at = static_cast<int>(position);
      Piece key{};
      Piece value{};
      key.load(old_.key(at), count);
      value.load(old_.value(at), count);
      key.store(cached_.key(at), count);
      value.store(cached_.value(at), count);
    }
  }

  // Appends the new keys and values among this block's positions, and returns the scaled query.
  // Half of the warps do each.
  [[nodiscard]] DW_INLINE Floats append_and_ask() const {
    constexpr int kHalf = kThreads / 2;
    __shared__ Array<float, kMaxHeadSize> query;
    const auto row = [](int width, auto read) { return WarpRow<decltype(read)>{width, read}; };
    if (this_thread() < kHalf) {
      const InputHead asked = attention_.query(tokens_, at_, row);
      DW_ROLLED
      for (int column = this_thread(); column < kPieceSize << group_bits_; column += kHalf) {
        query[column] = column < size() ? asked.at(column) * attention_.heads.scale : 0;
      }
    } else {
      const auto past = static_cast<int>(tokens_.past);
      DW_ROLLED
      for (int position = greater(first_, past); position < last_; ++position) {
        const NewEntry entry =
            attention_.entry(tokens_, cache_, {key_.outer, key_.middle, position - past}, row);
        DW_ROLLED
        for (int column = this_thread() - kHalf; column < size(); column += kHalf)
          entry.store(column);
      }
    }
    __syncthreads();  // This also publishes the writes to the KV cache.
    Floats own{};
    DW_UNROLL
    for (int i = 0; i < kPieceSize; ++i) own[i] = query[column_ + i];
    return own;
  }

  // Takes in this group's positions from `first` on. It starts all their loads before it uses one.
  template <class Piece>
  DW_INLINE void add_positions(int first, Values mask, Partial& partial) const {
    constexpr int kCount = Piece::kInFlight;
    const int count = size() - column_;
    Array<Piece, kCount> keys{};
    Array<Piece, kCount> values{};
    DW_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const int position = lesser(first + i, last_ - 1);
      const CachedRows rows = position < old_count_ ? old_ : cached_;
      if (count <= 0) continue;
      keys[i].load(rows.key(position), count);
      values[i].load(rows.value(position), count);
    }
    Array<float, kCount> scores{};
    DW_UNROLL
    for (int i = 0; i < kCount * kPieceSize; ++i) {
      float& score = scores[i / kPieceSize];
      score = fma(keys[i / kPieceSize].at(i % kPieceSize), partial.query[i % kPieceSize], score);
    }
    DW_ROLLED
    for (int distance = 1; distance < 1 << group_bits_; distance *= 2) {
      DW_UNROLL
      for (int i = 0; i < kCount; ++i)
        scores[i] += __shfl_xor_sync(0xffffffffU, scores[i], distance);
    }
    if (attention_.heads.soft_cap != 0 || tokens_.mask) adjust(scores, first, mask);
    float peak = partial.peak;
    DW_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if (first + i >= last_) scores[i] = minus_infinity();
      peak = greater(peak, scores[i]);
    }
    partial.raise_peak(peak);
    DW_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const float weight = exp(scores[i] - peak);
      partial.total += weight;
      DW_UNROLL
      for (int j = 0; j < kPieceSize; ++j) {
        partial.context[j] = fma(values[i].at(j), weight, partial.context[j]);
      }
    }
  }

  // Applies the soft cap and the mask. The scores rotate, which keeps the code to one copy.
  template <int kCount>
  DW_INLINE void adjust(Array<float, kCount>& scores, int first, Values mask) const {
    DW_ROLLED
    for (int position = first; position < first + kCount; ++position) {
      float score = attention_.heads.capped(scores[0]);
      if (tokens_.mask) {
        score = tokens_.masked_by(mask.at(lesser(position, last_ - 1) * tokens_.mask.column_stride),
                                  score);
      }
      DW_UNROLL
      for (int i = 0; i < kCount; ++i)
        scores[i] = i + 1 < kCount ? scores[(i + 1) % kCount] : score;
    }
  }

  // Returns one column's sum over the block's positions.
  [[nodiscard]] DW_INLINE SoftmaxSum add_up_groups(Partial& partial, int column) const {
    __shared__ Array<float, kWarps * kMaxHeadSize> contexts;
    __shared__ Array<float, kWarps> peaks;
    __shared__ Array<float, kWarps> totals;
    const int warp = this_thread() / kWarpSize;
    partial.raise_peak(warp_reduce(partial.peak, [](float a, float b) { return greater(a, b); }));
    DW_ROLLED
    for (int distance = 1 << group_bits_; distance < kWarpSize; distance *= 2) {
      partial.total += __shfl_xor_sync(0xffffffffU, partial.total, distance);
      DW_UNROLL
      for (int j = 0; j < kPieceSize; ++j) {
        partial.context[j] += __shfl_xor_sync(0xffffffffU, partial.context[j], distance);
      }
    }
    if (this_lane() < 1 << group_bits_) {
      DW_UNROLL
      for (int j = 0; j < kPieceSize; ++j) {
        contexts[(warp * kMaxHeadSize) + column_ + j] = partial.context[j];
      }
    }
    if (this_lane() == 0) {
      peaks[warp] = partial.peak;
      totals[warp] = partial.total;
    }
    __syncthreads();
    return SoftmaxSum::of(kWarps, [&](int i) {
      return SoftmaxSum{
          .peak = peaks[i], .total = totals[i], .context = contexts[(i * kMaxHeadSize) + column]};
    });
  }

  const Attention& attention_;
  const Parts& parts_;
  const Tokens& tokens_;
  const KvCache& cache_;
  RowIndex at_{};
  RowIndex key_{};
  int group_bits_ = 0;  // log2 of the threads in a group
  int column_;          // this thread's first
  int used_parts_;
  int first_;  // of this block's positions
  int last_;
  CachedRows cached_{};
  CachedRows old_{};
  int old_count_ = 0;  // the positions that are still in old_
};

DW_INLINE void attend(const AttentionLaunch& launch) {
  __shared__ Tokens tokens;
  __shared__ KvCache cache;
  let_next_kernel_start();
  if (this_thread() == 0 && launch.stored_cache == nullptr) {
    tokens = launch.tokens;
    cache = launch.cache;
  } else if (this_thread() == 0) {
    cache = *launch.stored_cache;
    tokens = launch.stored_tokens[cache.tokens];
  }
  __syncthreads();
  HeadBlock(launch, tokens, cache).run();
}

}  // namespace dw::cuda
