#include <algorithm>
#include <cstdio>

#include "rig.h"

#ifdef _WIN32
#include <io.h>
#endif

namespace test {
namespace {

using layer::Fault;

class OpenFile {
 public:
  OpenFile(const path& file, const char* mode) : stream_(std::fopen(file.string().c_str(), mode)) {}
  OpenFile(const OpenFile&) = delete;
  OpenFile& operator=(const OpenFile&) = delete;
  ~OpenFile() { static_cast<void>(std::fclose(stream_)); }

#ifdef _WIN32
  [[nodiscard]] int64_t handle() const { return _get_osfhandle(_fileno(stream_)); }
#else
  [[nodiscard]] int64_t handle() const { return fileno(stream_); }
#endif

 private:
  std::FILE* stream_;
};

// A ragged write that lengthens a file, and a read up to its end. Returns the function that failed.
std::string trial(const layer::Settings& system, bool by_handle) {
  constexpr int64_t kOffset = 1001;
  const Bytes before = random_bytes(2 * kPage, 1);
  const Bytes bytes = random_bytes((7 * kPage) + 13, 2);
  const path file = file_with("faults", before);
  const OpenFile lender(file, "r+b");
  Buffer source(bytes, 3);
  Buffer copy(Bytes(bytes.size()), 5);
  Rig rig({.block_size = 2 * kPage, .queue_depth = 2, .threads = 1}, system);
  if (!rig.has_engine()) {
    expect(system.fault == Fault::kError && *dw_last_error() != '\0', "a reason");
    return rig.end().faulted;
  }
  int failures = 0;
  const auto insist = [&](const auto& start) {
    const dw_outcome& outcome = start();
    rig.wait();
    if (outcome.state == DW_MOVED) return;
    ++failures;
    expect(outcome.state != DW_FILE_TOO_SHORT && outcome.error == layer::kIoError, "the cause");
    const dw_outcome& again = start();
    rig.wait();
    expect(again.state == DW_MOVED, "an engine that still works");
  };
  insist([&]() -> auto& {
    return rig.write(file, source, kOffset, by_handle ? lender.handle() : -1);
  });
  insist([&]() -> auto& { return rig.read(file, copy, kOffset); });
  const layer::Record record = rig.end();
  const bool is_right =
      copy.bytes() == bytes && contents(file, kOffset) == bytes &&
      std::equal(before.begin(), before.begin() + kOffset, contents(file).begin());
  if (!is_right) fail("wrong bytes after a fault in " + record.faulted);
  if (record.fault_lost_data && failures == 0) fail("silence after " + record.faulted);
  if (system.fault != Fault::kError && failures > 0) fail("no resumption of " + record.faulted);
  return record.faulted;
}

void sweep(Fault fault, const std::set<std::string>& must_reach) {
  std::set<std::string> reached;
  for (int variant = 0; variant < 3; ++variant) {
    layer::Settings system{
        .fault = fault, .refuses_direct_open = variant == 1, .lacks_queue = variant > 0};
    for (;; ++system.fault_at) {
      const std::string function = trial(system, variant == 2);
      if (function.empty()) break;
      reached.insert(function);
    }
  }
  const bool has_queue =
      Rig({.block_size = kPage, .queue_depth = 1, .threads = 1}).end().has_queue;  // qemu has none.
  for (const std::string& each : must_reach) {
    const bool needs_queue = each.starts_with("io_") || each == "an event";
    if (!reached.contains(each) && (has_queue || !needs_queue)) fail("never reached " + each);
  }
}

const Case kErrors("an error at each call in turn is reported or harmless",
                   [](const auto& /*executor*/) {
#ifdef _WIN32
                     sweep(Fault::kError,
                           {"CreateFileW", "ReOpenFile", "CreateEventW", "CloseHandle", "ReadFile",
                            "WriteFile", "GetOverlappedResult", "GetFileInformationByHandle",
                            "GetFileInformationByHandleEx", "DeviceIoControl", "VirtualAlloc"});
#else
  sweep(Fault::kError, {"open", "close", "fstat", "fcntl", "fallocate", "pread", "pwrite", "mmap",
                        "pthread_create", "io_setup", "io_submit", "io_getevents", "an event"});
#endif
                   });

const Case kResumed("short and interrupted calls are resumed", [](const auto& /*executor*/) {
#ifdef _WIN32
  sweep(Fault::kInterrupt, {"CreateFileW", "ReadFile", "WriteFile", "GetOverlappedResult"});
  sweep(Fault::kShort, {"ReadFile", "WriteFile"});
#else
  sweep(Fault::kInterrupt, {"open", "pread", "pwrite", "io_submit", "io_getevents", "an event"});
  sweep(Fault::kShort, {"pread", "pwrite", "io_submit"});
#endif
});

const Case kFull("a full disk leaves the file at its old length", [](const auto& /*executor*/) {
  const Bytes before = random_bytes(kPage + 1, 3);
  Buffer source(random_bytes(9 * kPage, 4), 0);
  // In the first end, the middle and the last end; then also with a fault in each later call.
  for (const int64_t room : {kPage + 2, 5 * kPage, 10 * kPage}) {
    layer::Settings system{.lacks_queue = room != 5 * kPage, .disk_bytes = room};
    do {
      const path file = file_with("full", before);
      Rig rig(
          {.block_size = kPage, .queue_depth = 3, .threads = system.fault == Fault::kNone ? 2 : 1},
          system);
      const dw_outcome* outcome = rig.has_engine() ? &rig.write(file, source, kPage + 1) : nullptr;
      const std::string faulted = rig.end().faulted;
      expect(
          outcome == nullptr || outcome->state == DW_NOT_MOVED || outcome->state == DW_NOT_OPENED,
          "a failure");
      if (faulted.empty()) {
        expect(outcome != nullptr && outcome->error == layer::kDiskFull, "the cause");
        expect(contents(file) == before, "the old file");
        if (system.fault == Fault::kError) break;
      }
      system.fault_at += system.fault == Fault::kError ? 1 : 0;
      system.fault = Fault::kError;
    } while (room == 10 * kPage);
  }
});

const Case kRefused(
    "missing and short files, and a read-only handle", [](const auto& /*executor*/) {
      const Bytes bytes = random_bytes(kPage + 7, 5);
      const path file = file_with("short", bytes);
      const OpenFile read_only(file, "rb");
      const Bytes blank(bytes.size());
      Buffer buffer(blank, 0);
      Rig rig({.block_size = kPage, .queue_depth = 2, .threads = 1});
      const dw_outcome& missing = rig.read("absent", buffer, 0);
      const dw_outcome& too_short = rig.read(file, buffer, 1);
      const dw_outcome& forbidden = rig.write(file, buffer, 0, read_only.handle());
      rig.end();
      expect(missing.state == DW_NOT_OPENED && missing.error == 2, "no such file");
      expect(too_short.state == DW_FILE_TOO_SHORT && too_short.file_size == kPage + 7, "its size");
      expect(forbidden.state == DW_NOT_OPENED, "a refusal");
      expect(buffer.bytes() == blank && contents(file) == bytes, "nothing changed");
    });

}  // namespace
}  // namespace test
