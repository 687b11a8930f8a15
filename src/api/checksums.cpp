#include <utility>

#include "api/counters.h"
#include "api/status.h"
#include "cpu/crc32.h"
#include "cpu/fingerprint.h"

namespace {

bool overlaps(const dw_crc32_job& job) {
  const auto source = reinterpret_cast<uintptr_t>(job.source);
  const auto destination = reinterpret_cast<uintptr_t>(job.destination);
  const uintptr_t distance = source < destination ? destination - source : source - destination;
  return job.destination != nullptr && std::cmp_less(distance, job.bytes);
}

}  // namespace

dw_status dw_fingerprint(const void* data, int64_t bytes, const dw_executor* executor,
                         int64_t* hash) {
  return dw::guarded([&] {
    if (executor == nullptr || hash == nullptr) dw::refuse("executor or hash is null");
    if (executor->gpu != DW_CPU) dw::refuse("a fingerprint needs the CPU");
    if (bytes < 0 || (data == nullptr && bytes > 0)) dw::refuse("data is not an array");
    *hash = static_cast<int64_t>(
        dw::cpu::fingerprint(static_cast<const char*>(data), bytes, *executor));
  });
}

int32_t dw_has_fast_crc32() { return dw::cpu::has_fast_crc32() ? 1 : 0; }

dw_status dw_crc32(const dw_crc32_job* job, const dw_executor* executor, uint32_t* crc) {
  return dw::guarded([&] {
    if (job == nullptr || executor == nullptr || crc == nullptr) {
      dw::refuse("job, executor or crc is null");
    }
    if (executor->gpu != DW_CPU) dw::refuse("CRC-32 runs only on the CPU");
    if (job->bytes < 0) dw::refuse("bytes is negative");
    if (job->source == nullptr && job->bytes > 0) dw::refuse("the source has no memory");
    if (!std::in_range<uint32_t>(job->crc)) dw::refuse("crc does not fit in 32 bits");
    if (overlaps(*job)) dw::refuse("dst and src overlap in memory. Clone src first.");
    *crc = dw::cpu::crc32(*job, *executor);
    ++dw::checksum_calls;
  });
}
