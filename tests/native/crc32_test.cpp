#include <algorithm>
#include <random>
#include <vector>

#include "deepwheel_io.h"
#include "harness.h"

namespace test {
namespace {

using Bytes = std::vector<uint8_t>;

// The definition of CRC-32, one bit at a time.
uint32_t reference(const uint8_t* data, int64_t bytes, uint32_t crc) {
  crc = ~crc;
  for (int64_t bit = 0; bit < 8 * bytes; ++bit) {
    const bool overflows = ((crc ^ static_cast<uint32_t>(data[bit / 8] >> (bit % 8))) & 1) != 0;
    crc = (crc >> 1) ^ (overflows ? 0xedb88320 : 0);
  }
  return ~crc;
}

int64_t calls() {
  dw_info info{};
  dw_describe(&info);
  return info.checksum_calls;
}

uint32_t crc_of(const dw_crc32_job& job, const dw_executor& executor) {
  const int64_t before = calls();
  uint32_t crc = 0;
  expect(dw_crc32(&job, &executor, &crc) == DW_OK && calls() == before + 1, "a counted call");
  return crc;
}

dw_crc32_job job_for(const void* source, void* destination, int64_t bytes, int64_t crc = 0) {
  return {
      .source = source, .destination = destination, .bytes = bytes, .crc = crc, .is_streaming = 0};
}

void check_length(int64_t bytes, std::mt19937& generator, const dw_executor& executor) {
  const auto skew = static_cast<int64_t>(generator() % 64);
  const auto copy_skew = static_cast<int64_t>(generator() % 64);
  const auto carried = static_cast<uint32_t>(generator());
  Bytes source(static_cast<size_t>(skew + bytes));  // ASan sees a read past its end.
  for (uint8_t& each : source) each = static_cast<uint8_t>(generator());
  const uint32_t expected = reference(source.data() + skew, bytes, carried);
  dw_crc32_job job = job_for(source.data() + skew, nullptr, bytes, carried);
  expect(crc_of(job, executor) == expected, "the CRC");

  const Bytes blank(static_cast<size_t>(bytes + 128), 0x5a);
  Bytes wanted = blank;
  std::copy_n(source.begin() + skew, bytes, wanted.begin() + copy_skew);
  for (const int64_t is_streaming : {0, 1}) {
    Bytes copy = blank;
    job.destination = copy.data() + copy_skew;
    job.is_streaming = is_streaming;
    expect(crc_of(job, executor) == expected, "the CRC of a copy");
    expect(copy == wanted, "a copy, and nothing written around it");
  }
}

const Case kKnown("CRC-32 has its published check value", Where::kCpu, [](const auto& executor) {
  expect(crc_of(job_for("123456789", nullptr, 9), executor) == 0xcbf43926, "the check value");
  expect(crc_of(job_for(nullptr, nullptr, 0, 7), executor) == 7, "no change from no bytes");
});

const Case kLengths("CRC-32 at any length and alignment", Where::kCpu, [](const auto& executor) {
  std::mt19937 generator(1);  // NOLINT(bugprone-random-generator-seed): repeatable on purpose
  for (int64_t bytes = 0; bytes < 900; ++bytes) check_length(bytes, generator, executor);
  for (const int64_t bytes : {4096, 65'537, 300'007}) check_length(bytes, generator, executor);
});

const Case kRefusals("a bad CRC-32 job writes nothing", Where::kCpu, [](const auto& executor) {
  Bytes memory(200);
  std::fill_n(memory.begin(), 100, 1);
  const Bytes before = memory;
  uint8_t* const start = memory.data();
  for (const dw_crc32_job& job :
       {job_for(start, start + 99, 100), job_for(start + 99, start, 100), job_for(start, start, 1),
        job_for(start, start + 100, -1), job_for(nullptr, start, 1),
        job_for(start, start + 100, 100, -1), job_for(start, start + 100, 100, int64_t{1} << 32)}) {
    uint32_t crc = 5;
    expect(dw_crc32(&job, &executor, &crc) == DW_BAD_ARGUMENT, "a refusal");
    expect(memory == before && crc == 5, "nothing written");
  }
  crc_of(job_for(start, start + 100, 100), executor);
  expect(memory == Bytes(200, 1), "a copy to the bytes right after the source");
});

}  // namespace
}  // namespace test
