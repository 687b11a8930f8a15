// CUDA graphs of our own launches.
#pragma once

#include <cstdint>

#include "cuda/gpu.h"

namespace dw::cuda {

// A CUDA graph: a chain of launches that the driver replays in one call. It is built node by node,
// since a stream capture would make other threads' calls to CUDA fail.
class Graph {
 public:
  // Starts an empty graph. `gpu` must live until finish().
  explicit Graph(const Launcher& gpu);
  ~Graph();
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;

  // Records a launch, with the arguments of Launcher::launch().
  template <class Arguments>
  void launch(const char* kernel, int32_t blocks, const Arguments& arguments) {
    static_assert(sizeof(Arguments) <= kMaxArgumentBytes);
    add(kernel, blocks, &arguments);
  }

  void finish();
  void replay(const Launcher& gpu) const;

 private:
  void add(const char* kernel, int32_t blocks, const void* arguments);

  const Launcher* builder_;
  void* graph_ = nullptr;
  void* last_node_ = nullptr;
  void* executable_ = nullptr;
};

}  // namespace dw::cuda
