// The CUDA back end for row-wise operations, matmul, attention and decode steps.
#pragma once

#include <memory>
#include <string>

#include "cuda/graph.h"
#include "cuda/kernels/inference_arguments.h"
#include "deepwheel.h"
#include "math/backward.h"
#include "math/decoder.h"
#include "math/rowwise.h"

namespace dw::cuda {

void map_rows(const Rowwise& rowwise, const dw_executor& executor);
void backward_rows(const Backward& call, const dw_executor& executor);
void matmul(const Matmul& job, const dw_executor& executor);
void attend(const Attention& attention, const Tokens& tokens, const KvCache& cache,
            const dw_executor& executor);
void decode(const Decoding& decoding, const Tokens& tokens, const KvCache* caches,
            const dw_executor& executor);

// A cache of one decode step's launches as a CUDA graph.
class Replay {
 public:
  // Runs the step as a graph, or returns false for the caller to launch it directly. `key` holds
  // all that the graph depends on, and `stored` is GPU memory for the Step.
  // A graph is built only once the same key has come twice in a row.
  bool run(const std::string& key, const Decoding& decoding, const Tokens& tokens,
           const KvCache* caches, Step* stored, const dw_executor& executor);

 private:
  std::string key_;
  std::unique_ptr<Graph> graph_;
  bool has_failed_ = false;
};

}  // namespace dw::cuda
