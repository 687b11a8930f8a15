// Launches the CUDA inference kernels, directly or as a CUDA graph.
#include "cuda/inference.h"

#include <algorithm>
#include <cstring>
#include <span>

#include "core/error.h"
#include "cuda/kernels/inference_arguments.h"
#include "cuda/matmul.h"
#include "cuda/rowwise.h"

namespace dw::cuda {
namespace {

// What a program keeps on the GPU besides its buffers. The tokens and the caches are for a graph.
class Stored {
 public:
  static constexpr size_t kArrivalBytes = Parts::kMostInAll / 2 * sizeof(uint32_t);

  Stored(const Program& program, char* start)
      : start_(start), caches_(static_cast<size_t>(program.cache_count())) {}

  [[nodiscard]] uint32_t* arrivals() const { return reinterpret_cast<uint32_t*>(start_); }
  [[nodiscard]] KvCache* caches() const {
    return reinterpret_cast<KvCache*>(start_ + kArrivalBytes);
  }
  [[nodiscard]] Tokens* tokens() const { return reinterpret_cast<Tokens*>(caches() + caches_); }
  [[nodiscard]] float* results() const { return reinterpret_cast<float*>(tokens() + caches_); }

  // Clears the arrivals and sends the rest, in pieces that fit a kernel's arguments.
  void send(std::span<const KvCache> caches, std::span<const Tokens> tokens,
            const Launcher& gpu) const {
    static_assert(sizeof(KvCache) % sizeof(uint64_t) == 0 &&
                  sizeof(Tokens) % sizeof(uint64_t) == 0);
    Words piece{.destination = reinterpret_cast<uint64_t*>(start_),
                .count = kArrivalBytes / sizeof(uint64_t)};
    for (const auto bytes : {std::as_bytes(caches), std::as_bytes(tokens)}) {
      for (size_t first = 0; first < bytes.size(); first += sizeof(uint64_t)) {
        if (piece.count == Words::kMost) {
          gpu.launch("store_words", 1, piece);
          piece.destination += std::exchange(piece.count, 0);
        }
        std::memcpy(&piece.words[piece.count++], &bytes[first], sizeof(uint64_t));
      }
    }
    gpu.launch("store_words", 1, piece);
  }

 private:
  char* start_;
  size_t caches_;
};

int64_t queries_of(const AttentionLaunch& launch) {
  return launch.tokens.rows() * launch.attention.heads.queries;
}

// The back end for Program::run_steps(). It sends the kernels to a Launcher or a Graph.
template <class Target>
struct BackEnd {
  Target& target;
  const Launcher& gpu;
  const Run& run;
  const Stored& stored;

  void map_rows(const Rowwise& job) const { launch_map_rows(target, job); }

  void matmul(const Matmul& job) const {
    const MatmulPlan plan = plan_matmul(job, gpu);
    target.launch(plan.kernel, plan.blocks, plan.arguments);
  }

  void attend(const Attention& attention, size_t number) const {
    const KvCache& cache = run.caches[number];
    AttentionLaunch launch{.attention = attention,
                           .tokens = run.tokens[static_cast<size_t>(cache.tokens)],
                           .cache = cache,
                           .parts = {.arrivals = stored.arrivals(), .results = stored.results()}};
    // A graph's grid is fixed, so it has the blocks that a long cache needs.
    const int64_t blocks = std::min(2 * gpu.multiprocessors(), Parts::kMostInAll);
    launch.parts.count = static_cast<int32_t>(
        std::clamp<int64_t>(blocks / queries_of(launch), 1, Parts::kMostOfAQuery));
    if constexpr (std::is_same_v<Target, Graph>) {
      launch.stored_cache = stored.caches() + number;
      launch.stored_tokens = stored.tokens();
    }
    target.launch("attend_heads", as_grid(queries_of(launch) * launch.parts.count), launch);
  }
};

// Returns a graph of the program's steps, or null if the driver fails to build it.
std::unique_ptr<Graph> graph_of(const Program& program, const Run& run, Stored stored,
                                const Launcher& gpu, bool overlaps) {
  try {
    auto graph = std::make_unique<Graph>(gpu, overlaps);
    const BackEnd<Graph> back_end{.target = *graph, .gpu = gpu, .run = run, .stored = stored};
    program.run_steps(back_end, run);
    graph->finish();
    return graph;
  } catch (const Error&) {
    return nullptr;  // Plain launches need less memory, and report any real fault.
  }
}

}  // namespace

void attend(const Attention& attention, const Tokens& tokens, const KvCache& cache,
            const dw_executor& executor) {
  const AttentionLaunch launch{
      .attention = attention, .tokens = tokens, .cache = cache, .parts = {.count = 1}};
  Launcher(executor.gpu, executor.stream)
      .launch("attend_heads", as_grid(queries_of(launch)), launch);
}

int64_t stored_bytes(const Program& program) {
  int32_t head_size = 0;
  for (const Step& step : program.steps()) head_size = std::max(head_size, step.heads.size);
  return int64_t{Stored::kArrivalBytes} +
         (program.cache_count() * int64_t{sizeof(KvCache) + sizeof(Tokens)}) +
         (Parts::kMostInAll * Parts::floats_of_each(head_size) * int64_t{sizeof(float)});
}

void run_program(const Program& program, const Run& run, char* stored,
                 const dw_executor& executor) {
  const Launcher gpu(executor.gpu, executor.stream);
  const Stored kept(program, stored);
  const BackEnd<const Launcher> back_end{.target = gpu, .gpu = gpu, .run = run, .stored = kept};
  kept.send({}, {}, gpu);
  back_end.map_rows(program.copy_in(run));
  program.run_steps(back_end, run);
  back_end.map_rows(program.copy_out(run));
}

const Graph* Replays::find_graph(const Program& program, const Run& run, char* stored,
                                 const Launcher& gpu) {
  const auto [entry, is_new] = graphs_.try_emplace({run.tokens[0].batch, run.tokens[0].count});
  if (is_new) return nullptr;
  auto& found = entry->second;
  if (found) return found->get();
  std::unique_ptr<Graph> graph;
  if (gpu.can_start_early()) graph = graph_of(program, run, {program, stored}, gpu, true);
  if (!graph) graph = graph_of(program, run, {program, stored}, gpu, false);
  return found.emplace(std::move(graph)).get();
}

bool Replays::run(const Program& program, const Run& run, char* stored,
                  const dw_executor& executor) {
  const Launcher gpu(executor.gpu, executor.stream);
  if (is_capturing(executor.stream)) return false;
  if (const std::pair workspace{executor.gpu, stored}; workspace != workspace_) {
    graphs_.clear();
    workspace_ = workspace;
  }
  const Graph* const graph = find_graph(program, run, stored, gpu);
  if (graph == nullptr) return false;
  Stored(program, stored).send(run.caches, run.tokens, gpu);
  launch_map_rows(gpu, program.copy_in(run));
  graph->replay(gpu);
  launch_map_rows(gpu, program.copy_out(run));
  return true;
}

}  // namespace dw::cuda
