// Spreads a step over threads. Where tensors are cut depends only on their sizes, so the result
// does not depend on the number of threads.
#include "cpu/optimizer.h"

#include <algorithm>
#include <vector>

#include "core/sizes.h"
#include "cpu/kernels/optimizer.h"
#include "math/adagrad.h"
#include "math/adam.h"
#include "math/lion.h"
#include "platform/threads.h"

namespace dw::cpu {
namespace {

// Long enough for the prefetcher to get going, short enough to stay in the L2 cache for `copy`.
constexpr int64_t kChunkSize = 32768;

// All tensors of a step, as one numbered sequence of chunks.
template <class Rule>
class Chunks {
 public:
  explicit Chunks(std::span<const Update<Rule>> updates) : updates_(updates) {
    starts_.reserve(updates.size() + 1);
    starts_.push_back(0);
    for (const auto& [rule, operands] : updates) {
      starts_.push_back(starts_.back() + divide_up(operands.size, kChunkSize));
      values_ = std::min(values_ + operands.size, kMaxSize);
    }
  }

  [[nodiscard]] size_t count() const { return start_of(updates_.size()); }
  [[nodiscard]] size_t start_of(size_t tensor) const {
    return static_cast<size_t>(starts_[tensor]);
  }

  // Calls visit(tensor's index, chunk's index, chunk's operands).
  template <class Visit>
  void for_each(dw_executor executor, const Visit& visit) const {
    if (values_ <= kChunkSize) executor.threads = 1;  // Waking threads would take longer.
    platform::parallel_for(executor, starts_.back(), [&](int64_t chunk) {
      const auto start = std::ranges::upper_bound(starts_, chunk) - 1;
      const auto tensor = static_cast<size_t>(start - starts_.begin());
      visit(tensor, static_cast<size_t>(chunk),
            updates_[tensor].operands.slice((chunk - *start) * kChunkSize, kChunkSize));
    });
  }

 private:
  std::span<const Update<Rule>> updates_;
  std::vector<int64_t> starts_;
  int64_t values_ = 0;
};

template <class Rule>
auto update_kernel(const dw_executor& executor) {
  return with_isa(executor, [](auto isa) { return &update_chunk<decltype(isa)::value, Rule>; });
}

}  // namespace

template <class Rule>
void update(std::span<const Update<Rule>> updates, const dw_executor& executor) {
  const auto kernel = update_kernel<Rule>(executor);
  Chunks(updates).for_each(executor, [&](size_t tensor, size_t, const Operands& operands) {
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
  const Chunks chunks(updates);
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

}  // namespace dw::cpu
