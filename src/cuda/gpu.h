// Finds a GPU, loads the kernels onto it and launches them.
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

// Describes a GPU without creating a context.
Gpu find_gpu(int ordinal);

bool is_capturing(void* stream);

// Returns a block count as a grid size, or throws if a launch cannot have so many.
int32_t as_grid(int64_t blocks);

// Returns the GPU's primary context, which torch uses too. It is never released.
void* primary_context(const Gpu& gpu);

// Makes a context current for its own lifetime. Left current, it would change torch's device.
class CurrentContext {
 public:
  explicit CurrentContext(void* context);
  ~CurrentContext();
  CurrentContext(const CurrentContext&) = delete;
  CurrentContext& operator=(const CurrentContext&) = delete;
};

struct LoadedGpu;

// Launches kernels on one stream. While it lives, the GPU's primary context is current on this
// thread. Nothing here waits for the GPU or allocates on it.
class Launcher {
 public:
  // A GPU's first launcher loads every kernel, since that cannot be done during a graph capture.
  Launcher(int ordinal, void* stream);

  // Runs `blocks` blocks of kThreads threads; 0 is allowed.
  template <class Arguments>
  void launch(const char* kernel, int32_t blocks, const Arguments& arguments) const {
    static_assert(sizeof(Arguments) <= kMaxArgumentBytes);
    launch_bytes(kernel, blocks, &arguments, sizeof arguments);
  }

  // Returns a kernel's handle, for a node of a graph.
  [[nodiscard]] void* function(const char* kernel) const;
  [[nodiscard]] void* stream() const { return stream_; }
  [[nodiscard]] int multiprocessors() const;

  // Whether a graph's kernel may start before the last has ended (programmatic dependent launch).
  [[nodiscard]] bool can_start_early() const;

 private:
  void launch_bytes(const char* kernel, int32_t blocks, const void* arguments, size_t size) const;

  const LoadedGpu* gpu_;
  void* stream_;
  CurrentContext current_;
};

}  // namespace dw::cuda
