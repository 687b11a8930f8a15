#include "cuda/graph.h"

#include "cuda/driver.h"

namespace dw::cuda {

Graph::Graph(const Launcher& gpu, bool overlaps) : builder_(&gpu), overlaps_(overlaps) {
  driver().check(driver().create_graph(&graph_, 0), "build a graph");
}

// The driver lets a replay that is under way run to its end.
Graph::~Graph() {
  if (executable_ != nullptr) driver().destroy_executable(executable_);
  driver().destroy_graph(graph_);
}

void Graph::add(const char* kernel, int32_t blocks, const void* arguments, bool starts_early) {
  void* parameter = const_cast<void*>(arguments);
  const KernelNode node{.function = builder_->function(kernel),
                        .grid_x = static_cast<unsigned>(blocks),
                        .grid_y = 1,
                        .grid_z = 1,
                        .block_x = kThreads,
                        .block_y = 1,
                        .block_z = 1,
                        .shared_bytes = 0,
                        .parameters = &parameter,
                        .extra = nullptr};
  void* const before = last_node_;
  const bool follows = before != nullptr && !starts_early;
  driver().check(driver().add_kernel_node(&last_node_, graph_, follows ? &before : nullptr,
                                          follows ? 1 : 0, &node),
                 "build a graph");
  if (before == nullptr || follows) return;
  constexpr Edge kProgrammatic{.from_port = 1, .type = 1};
  driver().check(driver().add_edges(graph_, &before, &last_node_, &kProgrammatic, 1),
                 "build a graph");
}

void Graph::finish() {
  builder_ = nullptr;
  driver().check(driver().instantiate_graph(&executable_, graph_, 0), "build a graph");
}

void Graph::replay(const Launcher& gpu) const {
  driver().check(driver().launch_graph(executable_, gpu.stream()), "replay a graph");
}

}  // namespace dw::cuda
