// A Rig runs a file engine under the test layer. The helpers here read and write files without it.
#pragma once

#include <deque>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "../native/harness.h"
#include "deepwheel_io.h"
#include "layer.h"

namespace test {

using Bytes = std::vector<char>;
using std::filesystem::path;

constexpr int64_t kPage = 4096;

Bytes random_bytes(int64_t count, uint64_t seed);
Bytes contents(const path& file, int64_t offset = 0);
path file_with(const char* name, const Bytes& bytes);

// Memory that starts `skew` bytes into a page, between guards.
class Buffer {
 public:
  Buffer(const Bytes& bytes, int64_t skew);
  [[nodiscard]] char* data() { return &all_[start_]; }
  [[nodiscard]] int64_t size() const { return size_; }
  [[nodiscard]] Bytes bytes() const;  // Fails if a guard has changed.

 private:
  Bytes all_;
  size_t start_;
  int64_t size_;
};

class Rig {
 public:
  explicit Rig(const dw_file_settings& engine, const layer::Settings& system = {});
  Rig(const Rig&) = delete;
  Rig& operator=(const Rig&) = delete;
  ~Rig();

  [[nodiscard]] bool has_engine() const { return engine_ != nullptr; }

  // The outcome is there after wait() or end().
  const dw_outcome& read(const path& file, Buffer& buffer, int64_t offset);
  const dw_outcome& write(const path& file, Buffer& buffer, int64_t offset, int64_t handle = -1);
  void wait();

  // Destroys the engine, and requires that it broke no rule and kept nothing.
  layer::Record end();

 private:
  const dw_outcome& start(const path& file, dw_transfer transfer);

  dw_file_engine* engine_ = nullptr;
  bool has_ended_ = false;
  std::deque<path> paths_;
  std::deque<dw_transfer> transfers_;
};

}  // namespace test
