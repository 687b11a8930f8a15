// The CUDA back end for attention and programs.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <utility>

#include "cuda/graph.h"
#include "deepwheel.h"
#include "math/program.h"

namespace dw::cuda {

void attend(const Attention& attention, const Tokens& tokens, const KvCache& cache,
            const dw_executor& executor);

// Returns the bytes of GPU memory that a program needs besides its buffers: the `stored` below.
int64_t stored_bytes(const Program& program);

// Runs a program with one launch for each step.
void run_program(const Program& program, const Run& run, char* stored, const dw_executor& executor);

// A program's CUDA graphs, one for each batch and count. They all point into one workspace.
class Replays {
 public:
  // Runs the program's steps as a graph, or returns false for the caller to launch them. A graph is
  // built when its size comes for the second time.
  bool run(const Program& program, const Run& run, char* stored, const dw_executor& executor);

 private:
  // Returns the graph of this run's size, or null if there is none yet or none can be built.
  const Graph* find_graph(const Program& program, const Run& run, char* stored,
                          const Launcher& gpu);

  std::pair<int32_t, char*> workspace_;  // with its GPU
  // Empty until a size has come twice, and then null if the driver has failed to build it.
  std::map<std::pair<int64_t, int64_t>, std::optional<std::unique_ptr<Graph>>> graphs_;
};

}  // namespace dw::cuda
