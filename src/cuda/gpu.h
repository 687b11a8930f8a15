#pragma once

#include <cstdint>
#include <string>

#include "cuda/images.h"
#include "cuda/kernels/shape.h"

namespace dw::cuda {

struct Gpu {
  int handle;
  int capability;  // 86 for 8.6
  std::string name;
  const Image* image;  // null if none runs on it
};

// Creates no context.
Gpu find_gpu(int ordinal);

bool is_capturing(void* stream);

// Refuses more blocks than a launch can have.
int32_t as_grid(int64_t blocks);

// The one that torch uses too. It is never released.
void* primary_context(const Gpu& gpu);

// Left current, a context would change torch's idea of the current device.
class CurrentContext {
 public:
  explicit CurrentContext(void* context);
  ~CurrentContext();
  CurrentContext(const CurrentContext&) = delete;
  CurrentContext& operator=(const CurrentContext&) = delete;
};

struct LoadedGpu;

// Launches on one stream. While it lives, the GPU's primary context is current on this thread.
// Nothing here waits for the GPU or allocates on it.
class Launcher {
 public:
  // The first one for a GPU loads every kernel, since that cannot be done during a graph capture.
  Launcher(int ordinal, void* stream);

  // Runs `blocks` blocks of kThreads threads; 0 is allowed.
  template <class Arguments>
  void launch(const char* kernel, int32_t blocks, const Arguments& arguments) const {
    static_assert(sizeof(Arguments) <= kMaxArgumentBytes);
    launch_bytes(kernel, blocks, &arguments, sizeof arguments);
  }

  // For graphs.
  [[nodiscard]] void* function(const char* kernel) const;
  [[nodiscard]] void* stream() const { return stream_; }

 private:
  void launch_bytes(const char* kernel, int32_t blocks, const void* arguments, size_t size) const;

  const LoadedGpu* gpu_;
  void* stream_;
  CurrentContext current_;
};

}  // namespace dw::cuda
