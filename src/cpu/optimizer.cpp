// Spreads an optimizer step over threads. The result does not depend on how many there are.
#include "cpu/optimizer.h"

#include <algorithm>
#include <numeric>
#include <type_traits>
#include <vector>

#include "core/sizes.h"
#include "cpu/kernels/optimizer.h"
#include "math/adagrad.h"
#include "math/adam.h"
#include "math/lion.h"
#include "platform/threads.h"

namespace dw::cpu {
namespace {

constexpr int64_t kShortChunk = 32768;

// The chunk size for large steps. It suits the prefetcher, if every thread still gets enough.
constexpr int64_t kLongChunk = 8 * kShortChunk;
constexpr int64_t kChunksPerThread = 8;

template <class Rule>
int64_t total_size(std::span<const Update<Rule>> updates) {
  int64_t total = 0;
  for (const auto& [rule, operands] : updates) total = std::min(total + operands.size, kMaxSize);
  return total;
}

// All tensors of a step, as one numbered sequence of chunks.
template <class Rule>
class Chunks {
 public:
  Chunks(std::span<const Update<Rule>> updates, int64_t chunk_size)
      : updates_(updates), chunk_size_(chunk_size) {
    starts_.reserve(updates.size() + 1);
    starts_.push_back(0);
    for (const auto& [rule, operands] : updates) {
      starts_.push_back(starts_.back() + divide_up(operands.size, chunk_size_));
    }
  }

  [[nodiscard]] size_t count() const { return start_of(updates_.size()); }
  [[nodiscard]] size_t start_of(size_t tensor) const {
    return static_cast<size_t>(starts_[tensor]);
  }

  // Calls visit(tensor's index, chunk's index, chunk's operands) for every chunk, in parallel.
  template <class Visit>
  void for_each(const dw_executor& executor, const Visit& visit) const {
    // Small tensors go to a thread in runs: they tend to lie side by side in memory.
    const int64_t chunks = starts_.back();
    const int64_t mean_size = divide_up(total_size(updates_), std::max<int64_t>(chunks, 1));
    const int64_t run = std::max<int64_t>(chunk_size_ / std::max<int64_t>(mean_size, 1), 1);
    platform::parallel_for(executor, divide_up(chunks, run), [&](int64_t task) {
      for (int64_t chunk = task * run; chunk < std::min((task + 1) * run, chunks); ++chunk) {
        const auto start = std::ranges::upper_bound(starts_, chunk) - 1;
        const auto tensor = static_cast<size_t>(start - starts_.begin());
        visit(tensor, static_cast<size_t>(chunk),
              updates_[tensor].operands.slice((chunk - *start) * chunk_size_, chunk_size_));
      }
    });
  }

 private:
  std::span<const Update<Rule>> updates_;
  int64_t chunk_size_;
  std::vector<int64_t> starts_;
};

template <class Rule>
auto update_kernel(const dw_executor& executor) {
  return with_isa(executor, [](auto isa) { return &update_chunk<decltype(isa)::value, Rule>; });
}

void for_each_moment_block(const Moments& moments, const dw_executor& executor, auto kernel) {
  const auto convert = [&](int64_t first, int64_t last) {
    for (int64_t block = first; block < last; ++block) kernel(moments, block * kValuesInBlock);
  };
  platform::parallel_ranges(executor, divide_up(moments.size, kValuesInBlock),
                            kShortChunk / kValuesInBlock, convert);
}

}  // namespace

template <class Rule>
void update(std::span<const Update<Rule>> updates, const dw_executor& executor) {
  const auto kernel = update_kernel<Rule>(executor);
  const auto blocks_kernel =
      with_isa(executor, [](auto isa) { return &update_blocks_chunk<decltype(isa)::value>; });
  const bool is_large = total_size(updates) > kLongChunk * kChunksPerThread * executor.threads;
  const Chunks chunks(updates, is_large ? kLongChunk : kShortChunk);
  chunks.for_each(executor, [&](size_t tensor, size_t, const Operands& operands) {
    if constexpr (std::is_same_v<Rule, Adam>) {
      if (operands.has_blocks()) return blocks_kernel(updates[tensor].rule, operands);
    }
    kernel(updates[tensor].rule, operands);
  });
}

template void update(std::span<const Update<Adam>>, const dw_executor&);
template void update(std::span<const Update<AdamRollback>>, const dw_executor&);
template void update(std::span<const Update<Adagrad>>, const dw_executor&);
template void update(std::span<const Update<Lion>>, const dw_executor&);

void update(std::span<const Update<Lamb>> updates, float* trust, const dw_executor& executor) {
  const auto measure =
      with_isa(executor, [](auto isa) { return &measure_chunk<decltype(isa)::value>; });
  // The chunk size is fixed, since it decides how the sums round.
  const Chunks chunks(updates, kShortChunk);
  std::vector<LambNorms> partial(chunks.count());
  chunks.for_each(executor, [&](size_t tensor, size_t chunk, const Operands& operands) {
    partial[chunk] = measure(updates[tensor].rule, operands);
  });

  for (size_t tensor = 0; tensor < updates.size(); ++tensor) {
    LambNorms sums{};
    for (size_t chunk = chunks.start_of(tensor); chunk < chunks.start_of(tensor + 1); ++chunk) {
      sums.param += partial[chunk].param;
      sums.direction += partial[chunk].direction;
    }
    trust[tensor] = updates[tensor].rule.trust(sums);
  }

  const auto kernel = update_kernel<Lamb>(executor);
  chunks.for_each(executor, [&](size_t tensor, size_t, const Operands& operands) {
    kernel(updates[tensor].rule.trusting(trust[tensor]), operands);
  });
}

void pack(const Moments& moments, const dw_executor& executor) {
  for_each_moment_block(moments, executor, with_isa(executor, [](auto isa) {
                          return &pack_block<decltype(isa)::value>;
                        }));
}

void unpack(const Moments& moments, const dw_executor& executor) {
  for_each_moment_block(moments, executor, with_isa(executor, [](auto isa) {
                          return &unpack_block<decltype(isa)::value>;
                        }));
}

double add_gradient(const GradientSum& job, const dw_executor& executor) {
  const auto kernel =
      with_isa(executor, [](auto isa) { return &add_gradient_chunk<decltype(isa)::value>; });
  // The chunk size is fixed, since it decides how the sums round.
  const int64_t chunks = divide_up(job.size, kShortChunk);
  std::vector<float> squares(static_cast<size_t>(chunks));
  platform::parallel_ranges(executor, chunks, 1, [&](int64_t first, int64_t last) {
    for (int64_t chunk = first; chunk < last; ++chunk) {
      const int64_t start = chunk * kShortChunk;
      squares[static_cast<size_t>(chunk)] =
          kernel(job, start, std::min(kShortChunk, job.size - start));
    }
  });
  return std::accumulate(squares.begin(), squares.end(), 0.0);
}

}  // namespace dw::cpu
