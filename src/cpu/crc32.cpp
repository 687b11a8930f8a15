#include "cpu/crc32.h"

#include "cpu/isa.h"
#include "cpu/kernels/crc32.h"
#include "platform/processor.h"

namespace dw::cpu {

bool has_fast_crc32() { return platform::features().crc; }

uint32_t crc32(const dw_crc32_job& job, const dw_executor& executor) {
  using Kernel = uint32_t (*)(CrcCursor);
  Kernel kernel = with_isa(
      executor, [](auto isa) -> Kernel { return crc_by_instructions<decltype(isa)::value>; });
  const platform::Features features = platform::features();
#ifdef __x86_64__
  if (!features.wide_crc) kernel = crc_by_instructions<Isa::kSse2>;
#endif
  CrcCursor cursor{
      .source = static_cast<const uint8_t*>(job.source),
      .destination = static_cast<uint8_t*>(job.destination),
      .bytes = job.bytes,
      .remainder = ~static_cast<uint32_t>(job.crc),
      .is_streaming = job.is_streaming != 0,
  };
  return ~(features.crc ? kernel(cursor) : advance_by_table(cursor, cursor.bytes));
}

}  // namespace dw::cpu
