// Spreads a fingerprint over threads. The result does not depend on how many there are.
#include "cpu/fingerprint.h"

#include <algorithm>
#include <atomic>

#include "core/sizes.h"
#include "cpu/kernels/fingerprint.h"
#include "platform/threads.h"

namespace dw::cpu {

uint64_t fingerprint(const char* data, int64_t bytes, const dw_executor& executor) {
  constexpr int64_t kChunk = int64_t{1} << 18;
  const auto kernel = with_isa(executor, [](auto isa) { return &fingerprint_chunk<isa.value>; });
  std::atomic<uint64_t> sum{0};
  platform::parallel_ranges(executor, divide_up(bytes, kChunk), 1, [&](int64_t from, int64_t to) {
    for (int64_t start = from * kChunk; start < to * kChunk; start += kChunk) {
      sum += kernel(data + start, std::min(kChunk, bytes - start), static_cast<uint64_t>(start));
    }
  });
  return sum;
}

}  // namespace dw::cpu
