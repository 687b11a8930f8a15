#include <algorithm>
#include <array>
#include <random>

#include "rig.h"

namespace test {
namespace {

// A round of requests that are all in flight together, against the same steps on a byte array.
void random_round(Rig& rig, const path& file, Bytes& model, std::mt19937_64& generator) {
  const auto up_to = [&](int64_t most) {
    const auto any = static_cast<int64_t>(generator() % static_cast<uint64_t>(most + 1));
    const auto near_a_page = (any / kPage * kPage) + static_cast<int64_t>(generator() % 3) - 1;
    const std::array choices{any, any / kPage * kPage, std::clamp<int64_t>(near_a_page, 0, most)};
    return choices.at(generator() % 3);
  };
  std::deque<Buffer> buffers;
  std::vector<std::pair<const dw_outcome*, Bytes>> expected;
  for (int request = 0; request < 12; ++request) {
    const bool is_write = model.empty() || generator() % 2 == 0;
    const int64_t offset = up_to(std::ssize(model) + (is_write ? 2 * kPage : 0));
    const int64_t size = up_to(is_write ? 14 * kPage : std::ssize(model) - offset);
    Bytes bytes = random_bytes(size, generator());
    Buffer& buffer = buffers.emplace_back(bytes, generator() % 2 == 0 ? 0 : up_to(kPage));
    if (is_write && size > 0) {
      model.resize(std::max(model.size(), static_cast<size_t>(offset + size)));
      std::ranges::copy(bytes, model.begin() + offset);
    } else if (!is_write) {
      std::copy_n(model.begin() + offset, size, bytes.begin());
    }
    expected.emplace_back(
        is_write ? &rig.write(file, buffer, offset) : &rig.read(file, buffer, offset), bytes);
  }
  rig.wait();
  for (size_t each = 0; each < expected.size(); ++each) {
    expect(expected[each].first->state == DW_MOVED, "success");
    expect(buffers[each].bytes() == expected[each].second, "the model's bytes in memory");
  }
}

const Case kModel("random writes and reads follow a byte array", [](const auto& /*executor*/) {
  std::vector<layer::Settings> systems{
      {}, {}, {}, {.refuses_direct_open = true}, {.refuses_direct_moves = true}};
#ifdef _WIN32
  systems.push_back({.sector = 4 * kPage});
#else
  systems.push_back({.lacks_queue = true});
#endif
  for (uint64_t seed = 0; seed < 3 * systems.size(); ++seed) {
    std::mt19937_64 generator(seed);
    const auto one_of = [&](std::array<int64_t, 3> values) { return values.at(generator() % 3); };
    const path file = file_with("model", {});
    Bytes model;
    Rig rig({.block_size = one_of({1000, 3 * kPage, 1 << 20}),
             .queue_depth = one_of({1, 3, 32}),
             .threads = one_of({1, 2, 4})},
            systems[seed % systems.size()]);
    for (int round = 0; round < 4; ++round) random_round(rig, file, model, generator);
    const layer::Record record = rig.end();
    expect(record.mixed == 0, "no page in a buffered and a direct call at once");
    expect(contents(file) == model, "the model's bytes in the file");
  }
});

const Case kSettings("block size, depth and threads take effect", [](const auto& /*executor*/) {
  const Bytes bytes = random_bytes((300 * kPage) + 5, 1);
  for (const dw_file_settings each :
       {dw_file_settings{.block_size = kPage, .queue_depth = 1, .threads = 1},
        {.block_size = 2 * kPage, .queue_depth = 7, .threads = 1},
        {.block_size = 4 * kPage, .queue_depth = 2, .threads = 3}}) {
    Buffer buffer(bytes, 1);
    const path file = file_with("settings", Bytes(bytes.size() + 3));  // Growth may be serial.
    Rig rig(each, {.threads_to_meet = static_cast<size_t>(each.threads)});
    rig.write(file, buffer, 3);
    rig.read(file, buffer, 3);
    const layer::Record record = rig.end();
    expect(record.largest == each.block_size, "blocks of that size");
    expect(std::ssize(record.threads) == each.threads, "that many threads");
    expect(record.most_in_flight >= (record.has_queue ? each.queue_depth : 1) &&
               record.most_in_flight <= each.queue_depth * each.threads,
           "that many in flight");
    expect(record.most_memory <= each.block_size * each.queue_depth * each.threads,
           "little memory");
    expect(record.buffered_bytes == (kPage - 3) + 8, "only a write's ends in the cache");
    expect(contents(file, 3) == bytes && buffer.bytes() == bytes, "the bytes");
  }
});

const Case kOverlap("small files share the queue, and need no copy", [](const auto& /*executor*/) {
  const Bytes bytes = random_bytes(2 * kPage, 2);
  Buffer buffer(bytes, 0);
  Rig rig({.block_size = 2 * kPage, .queue_depth = 32, .threads = 1}, {.threads_to_meet = 2});
  for (int each = 0; each < 20; ++each) rig.write(std::to_string(each), buffer, 0);
  layer::meet_other_threads();  // The worker has waited for this.
  const layer::Record record = rig.end();
  expect(!record.has_queue || record.most_in_flight == 20, "all the files in flight");
  expect(record.most_memory == 0 && record.buffered_bytes == 0, "the caller's memory, directly");
  for (int each = 0; each < 20; ++each) expect(contents(std::to_string(each)) == bytes, "a file");
});

const Case kMemoryOrder("a write waits for the read that fills it", [](const auto& /*executor*/) {
  const Bytes bytes = random_bytes(9 * kPage, 3);
  const path source = file_with("source", bytes);
  Buffer buffer(Bytes(bytes.size()), 7);
  Rig rig({.block_size = kPage, .queue_depth = 32, .threads = 2});
  rig.read(source, buffer, 0);
  rig.write("copy", buffer, 0);
  rig.end();
  expect(contents("copy") == bytes, "a copy");
});

// Without the layer, whose own lock would hide a race from ThreadSanitizer.
const Case kCallers("several callers share an engine", [](const auto& /*executor*/) {
  constexpr int64_t kShare = (5 * kPage) + 123;
  constexpr int64_t kTurns = 40;
  Bytes bytes = random_bytes(3 * kTurns * kShare, 5);
  Bytes copy(bytes.size());
  const path file = file_with("shared", {});
  const dw_file_settings settings{.block_size = kPage, .queue_depth = 2, .threads = 4};
  dw_file_engine* engine = nullptr;
  expect(dw_create_file_engine(&settings, &engine) == DW_OK, "an engine");
  std::array<std::deque<dw_transfer>, 3> transfers;
  std::vector<std::thread> callers;
  callers.reserve(3);
  for (size_t caller = 0; caller < 3; ++caller) {
    callers.emplace_back([&, caller] {
      for (int64_t turn = 0; turn < kTurns; ++turn) {
        const int64_t at = ((3 * turn) + static_cast<int64_t>(caller)) * kShare;
        for (char* memory : {bytes.data(), copy.data()}) {
          const int64_t is_write = memory == bytes.data() ? 1 : 0;
          transfers.at(caller).push_back({.path = file.c_str(),
                                          .handle = -1,
                                          .memory = memory + at,
                                          .bytes = kShare,
                                          .offset = at,
                                          .is_write = is_write,
                                          .outcome = {}});
          dw_start_transfer(engine, &transfers.at(caller).back());
        }
        dw_await_transfers(engine, static_cast<int32_t>(turn % 2));
      }
    });
  }
  for (std::thread& each : callers) each.join();
  dw_destroy_file_engine(engine);
  expect(copy == bytes && contents(file) == bytes, "every caller's bytes");
});

const Case kFar("offsets past 4 GiB", [](const auto& /*executor*/) {
  constexpr int64_t kOffset = (int64_t{1} << 32) - kPage - 1;
  const Bytes bytes = random_bytes(5 * kPage, 4);
  Buffer source(bytes, 0);
  Buffer copy(Bytes(bytes.size()), 0);
  const path file = file_with("far", {});
  Rig rig({.block_size = kPage, .queue_depth = 4, .threads = 1});
  rig.write(file, source, kOffset);
  rig.read(file, copy, kOffset);
  rig.end();
  expect(contents(file, kOffset) == bytes && copy.bytes() == bytes, "the bytes");
  std::filesystem::remove(file);
});

const Case kLocks("pages lock, or say why not", [](const auto& /*executor*/) {
  for (const bool refuses : {false, true}) {
    layer::arm({.refuses_lock = refuses});
#ifdef _WIN32
    dw_pages pages{.start = nullptr, .bytes = 1 << 20};  // more than the default working set
#else
    dw_pages pages{.start = nullptr, .bytes = kPage};  // less than any default limit
#endif
    expect(dw_allocate_pages(&pages) == DW_OK, "memory");
    const int32_t error = dw_lock_pages(&pages);
    if (error == 0) dw_unlock_pages(&pages);
    dw_free_pages(&pages);
    expect(layer::disarm().memory == 0, "the memory and the working set given back");
    expect((error != 0) == refuses, "the system's answer");
  }
});

}  // namespace
}  // namespace test
