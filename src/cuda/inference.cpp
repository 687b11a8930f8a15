// Launches the CUDA inference and row-wise kernels, directly or as a CUDA graph.
#include "cuda/inference.h"

#include <algorithm>

#include "core/error.h"

namespace dw::cuda {
namespace {

// The back end for Layer::run(). It sends a layer's kernels to a Launcher or a Graph.
template <class Target>
struct BackEnd {
  Target& target;
  const Tokens& tokens;
  const KvCache* caches = nullptr;
  const Step* stored = nullptr;
  int64_t layer = 0;

  void matmul(const Matmul& job) const {
    int64_t tiles = 0;
    for (const Matrix& matrix : job.matrices) {
      tiles += divide_up(matrix.outputs, columns_per_block(job));
    }
    target.launch(job.rows == 1 ? "matmul_row" : "matmul_rows",
                  as_grid(tiles * divide_up(job.rows, kBatchRows)), job);
  }

  void attend(const Attention& attention) {
    target.launch("attend_heads", as_grid(tokens.batch * attention.heads.queries),
                  AttentionLaunch{.attention = attention,
                                  .stored = stored,
                                  .layer = layer,
                                  .tokens = tokens,
                                  .cache = caches[layer]});
    ++layer;
  }
};

}  // namespace

void map_rows(const Rowwise& rowwise, const dw_executor& executor) {
  Launcher(executor.gpu, executor.stream).launch("map_rows", as_grid(rowwise.rows()), rowwise);
}

void backward_rows(const Backward& call, const dw_executor& executor) {
  Launcher(executor.gpu, executor.stream).launch("backward_rows", as_grid(call.tasks()), call);
}

void matmul(const Matmul& job, const dw_executor& executor) {
  const Launcher gpu(executor.gpu, executor.stream);
  BackEnd<const Launcher>{.target = gpu, .tokens = {}}.matmul(job);
}

void attend(const Attention& attention, const Tokens& tokens, const KvCache& cache,
            const dw_executor& executor) {
  const Launcher gpu(executor.gpu, executor.stream);
  BackEnd<const Launcher>{.target = gpu, .tokens = tokens, .caches = &cache}.attend(attention);
}

void decode(const Decoding& decoding, const Tokens& tokens, const KvCache* caches,
            const dw_executor& executor) {
  const Launcher gpu(executor.gpu, executor.stream);
  BackEnd<const Launcher> back_end{.target = gpu, .tokens = tokens, .caches = caches};
  decoding.run(back_end);
}

bool Replay::run(const std::string& key, const Decoding& decoding, const Tokens& tokens,
                 const KvCache* caches, Step* stored, const dw_executor& executor) {
  const Launcher gpu(executor.gpu, executor.stream);
  if (key != key_) {
    graph_.reset();
    has_failed_ = false;
    key_ = key;
    return false;
  }
  if (has_failed_ || is_capturing(executor.stream)) return false;
  if (!graph_) {
    try {
      auto graph = std::make_unique<Graph>(gpu);
      BackEnd<Graph> back_end{
          .target = *graph, .tokens = tokens, .caches = caches, .stored = stored};
      decoding.run(back_end);
      graph->finish();
      graph_ = std::move(graph);
    } catch (const Error&) {
      has_failed_ = true;  // Plain launches need less memory, and report any real fault.
      return false;
    }
  }
  StepToStore arguments{.step = {.tokens = tokens}, .destination = stored};
  std::copy_n(caches, decoding.layer_count, arguments.step.caches);
  gpu.launch("store_step", 1, arguments);
  graph_->replay(gpu);
  return true;
}

}  // namespace dw::cuda
