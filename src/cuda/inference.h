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

class Replay {
 public:
  // Runs the step as a graph, or returns false. `key` holds all that the graph would depend on,
  // and `stored` is room on the GPU. Only a key that comes twice running is worth a graph.
  bool run(const std::string& key, const Decoding& decoding, const Tokens& tokens,
           const KvCache* caches, Step* stored, const dw_executor& executor);

 private:
  std::string key_;
  std::unique_ptr<Graph> graph_;
  bool has_failed_ = false;
};

}  // namespace dw::cuda
