#include "rig.h"

#include <algorithm>
#include <cstdio>
#include <fstream>
#include <random>

namespace test {
namespace {

constexpr char kGuard = 0x5a;
constexpr int64_t kAlignment = 1 << 16;

}  // namespace

Bytes random_bytes(int64_t count, uint64_t seed) {
  std::mt19937_64 generator(seed);
  Bytes bytes(static_cast<size_t>(count));
  for (char& each : bytes) each = static_cast<char>(generator() | 1);
  return bytes;
}

Bytes contents(const path& file, int64_t offset) {
  Bytes bytes(std::filesystem::file_size(file) - static_cast<uint64_t>(offset));
  std::ifstream stream(file, std::ios::binary);
  expect(stream.seekg(offset).read(bytes.data(), std::ssize(bytes)).good(), "a readable file");
  return bytes;
}

path file_with(const char* name, const Bytes& bytes) {
  std::ofstream(name, std::ios::binary).write(bytes.data(), std::ssize(bytes));
  return name;
}

Buffer::Buffer(const Bytes& bytes, int64_t skew)
    : all_(bytes.size() + (3 * kAlignment), kGuard),
      start_(static_cast<size_t>(kAlignment -
                                 (reinterpret_cast<int64_t>(all_.data()) % kAlignment) + skew)),
      size_(std::ssize(bytes)) {
  std::ranges::copy(bytes, data());
}

Bytes Buffer::bytes() const {
  const char* const first = &all_[start_];
  const auto is_guard = [](char each) { return each == kGuard; };
  expect(std::all_of(all_.data(), first, is_guard) &&
             std::all_of(first + size_, all_.data() + all_.size(), is_guard),
         "untouched memory around the buffer");
  return {first, first + size_};
}

Rig::Rig(const dw_file_settings& engine, const layer::Settings& system) {
  layer::arm(system);
  dw_create_file_engine(&engine, &engine_);
}

Rig::~Rig() {
  if (has_ended_) return;
  dw_destroy_file_engine(engine_);
  layer::disarm();
}

const dw_outcome& Rig::start(const path& file, dw_transfer transfer) {
  if (transfer.handle == -1) transfer.path = paths_.emplace_back(file).c_str();
  expect(dw_start_transfer(engine_, &transfers_.emplace_back(transfer)) == DW_OK, "a start");
  return transfers_.back().outcome;
}

const dw_outcome& Rig::read(const path& file, Buffer& buffer, int64_t offset) {
  return start(file, {.path = nullptr,
                      .handle = -1,
                      .memory = buffer.data(),
                      .bytes = buffer.size(),
                      .offset = offset,
                      .is_write = 0,
                      .outcome = {}});
}

const dw_outcome& Rig::write(const path& file, Buffer& buffer, int64_t offset, int64_t handle) {
  return start(file, {.path = nullptr,
                      .handle = handle,
                      .memory = buffer.data(),
                      .bytes = buffer.size(),
                      .offset = offset,
                      .is_write = 1,
                      .outcome = {}});
}

void Rig::wait() { expect(dw_await_transfers(engine_, 120'000) == 1, "no hang"); }

layer::Record Rig::end() {
  dw_destroy_file_engine(engine_);
  has_ended_ = true;
  layer::Record record = layer::disarm();
  expect(record.misaligned == 0, "only aligned direct calls");
  expect(record.open_handles == 0 && record.memory == 0, "no handle or memory left");
  return record;
}

}  // namespace test

// Works in the folder that it is given.
int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): that fails the test too.
  if (argc != 2) return 2;
  std::error_code error;
  std::filesystem::current_path(argv[1], error);
  return error || test::failures_on("files", test::Where::kCpu, {}) != 0 ? 1 : 0;
}
