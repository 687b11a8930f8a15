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
  Graph(const Launcher& gpu, bool overlaps);
  ~Graph();
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;

  // Records a launch, with the arguments of Launcher::launch(). If the graph overlaps its kernels,
  // one whose arguments are marked kStartsEarly starts while the last is still running.
  template <class Arguments>
  void launch(const char* kernel, int32_t blocks, const Arguments& arguments) {
    static_assert(sizeof(Arguments) <= kMaxArgumentBytes);
    add(kernel, blocks, &arguments, overlaps_ && requires { Arguments::kStartsEarly; });
  }

  void finish();
  void replay(const Launcher& gpu) const;

 private:
  void add(const char* kernel, int32_t blocks, const void* arguments, bool starts_early);

  const Launcher* builder_;
  bool overlaps_;
  void* graph_ = nullptr;
  void* last_node_ = nullptr;
  void* executable_ = nullptr;
};

}  // namespace dw::cuda
