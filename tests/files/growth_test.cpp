// Checks the order of writes that lengthen a file: rising on Windows, and parallel on Linux.
#include <algorithm>

#include "rig.h"

namespace test {
namespace {

#ifdef _WIN32
constexpr bool kHasValidLength = true;
#else
constexpr bool kHasValidLength = false;
#endif

constexpr int64_t kDepth = 8;
constexpr int64_t kShare = (40 * kPage) + 77;

struct Scene {
  int64_t size = 0;  // of the file beforehand
  int64_t valid_length = 0;
  bool tells_valid_length = false;
  int64_t transfers = 1;  // queued together, at rising offsets
  int64_t threads = 1;
};

layer::Record write_from_the_start(const Scene& scene) {
  const Bytes bytes = random_bytes(scene.transfers * kShare, 1);
  const path file = file_with("growth", Bytes(static_cast<size_t>(scene.size)));
  std::deque<Buffer> buffers;
  Rig rig({.block_size = kPage, .queue_depth = kDepth, .threads = scene.threads},
          {.valid_length = scene.valid_length, .tells_valid_length = scene.tells_valid_length});
  for (int64_t at = 0; at < std::ssize(bytes); at += kShare) {
    const Bytes share(bytes.begin() + at, bytes.begin() + at + kShare);
    rig.write(file, buffers.emplace_back(share, 0), at);
  }
  rig.wait();
  layer::Record record = rig.end();
  expect(contents(file) == bytes, "the bytes");
  return record;
}

bool filled_the_queue(const layer::Record& record) {
  return !record.has_queue || record.most_in_flight >= kDepth;
}

const Case kGrowth("a growing file has no gap on Windows", [](const auto& /*executor*/) {
  for (Scene scene : {
           Scene{},
           {.tells_valid_length = true},
           {.transfers = 4},
           {.size = (3 * kPage) + 5, .valid_length = (3 * kPage) + 5},
           {.size = kShare, .tells_valid_length = true},  // pre-sized
           {.size = 3 * kShare, .valid_length = 999, .tells_valid_length = true, .transfers = 3},
       }) {
    for (const int64_t threads : {1, 4}) {
      scene.threads = threads;
      const layer::Record record = write_from_the_start(scene);
      if (kHasValidLength) {
        expect(record.zero_filled == 0, "no write that begins past the valid length");
      } else if (threads == 1) {
        expect(filled_the_queue(record), "parallel writes");
      }
    }
  }
});

const Case kOverwrite("valid data is overwritten in parallel", [](const auto& /*executor*/) {
  for (const bool tells : {false, true}) {
    for (const int64_t size : {kShare, kShare / 2}) {
      const layer::Record record =
          write_from_the_start({.size = size, .valid_length = size, .tells_valid_length = tells});
      expect(filled_the_queue(record), "parallel writes");
      expect(!kHasValidLength || record.zero_filled == 0, "the rest in order");
    }
  }
});

const Case kTogether("several files grow at once", [](const auto& /*executor*/) {
  const Bytes bytes = random_bytes(kShare, 2);
  Buffer buffer(bytes, 0);
  const std::vector files{file_with("one", {}), file_with("two", {}), file_with("three", {})};
  Rig rig({.block_size = kPage, .queue_depth = kDepth, .threads = 1}, {.threads_to_meet = 2});
  for (const path& each : files) rig.write(each, buffer, 0);
  layer::meet_other_threads();  // The worker has waited for this.
  rig.wait();
  const layer::Record record = rig.end();
  expect(!record.has_queue || record.most_in_flight >= 3, "a block of each file in flight");
  for (const path& each : files) expect(contents(each) == bytes, "a file");
});

}  // namespace
}  // namespace test
