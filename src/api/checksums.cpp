#include <utility>

#include "api/counters.h"
#include "api/status.h"
#include "cpu/crc32.h"

namespace {

bool overlaps(const dw_crc32_job& job) {
  const auto source = reinterpret_cast<uintptr_t>(job.source);
  const auto destination = reinterpret_cast<uintptr_t>(job.destination);
  const uintptr_t distance = source < destination ? destination - source : source - destination;
  return job.destination != nullptr && std::cmp_less(distance, job.bytes);
}

}  // namespace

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
