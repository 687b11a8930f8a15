// Launches the CUDA inference kernels, directly or as a CUDA graph.
#include "cuda/inference.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "core/error.h"
#include "cuda/kernels/inference_arguments.h"
#include "cuda/rowwise.h"

namespace dw::cuda {
namespace {

// The stored part of a run is its caches, and then its tokens.
const KvCache* caches_in(const char* stored) { return reinterpret_cast<const KvCache*>(stored); }

// The back end for Program::run_steps(). It sends the kernels to a Launcher or a Graph.
template <class Target>
struct BackEnd {
  Target& target;
  const Run* run = nullptr;
  const char* stored = nullptr;

  void map_rows(const Rowwise& job) const { launch_map_rows(target, job); }

  void matmul(const Matmul& job) const {
    int64_t tiles = 0;
    for (const Matrix& matrix : job.matrices) {
      tiles += divide_up(matrix.outputs, columns_per_block(job));
    }
    target.launch(job.rows == 1 ? "matmul_row" : "matmul_rows",
                  as_grid(tiles * divide_up(job.rows, kBatchRows)), job);
  }

  void attend(const Attention& attention, size_t number) const {
    const KvCache& cache = run->caches[number];
    AttentionLaunch launch{.attention = attention,
                           .tokens = run->tokens[static_cast<size_t>(cache.tokens)],
                           .cache = cache};
    if (stored != nullptr) {
      launch.stored_cache = caches_in(stored) + number;
      launch.stored_tokens =
          reinterpret_cast<const Tokens*>(caches_in(stored) + run->caches.size());
    }
    attend(launch);
  }

  void attend(const AttentionLaunch& launch) const {
    target.launch("attend_heads", as_grid(launch.tokens.batch * launch.attention.heads.queries),
                  launch);
  }
};

using Direct = BackEnd<const Launcher>;

// Sends a run's caches and tokens to the GPU, in pieces that fit a kernel's arguments.
// NOLINTNEXTLINE(readability-non-const-parameter): the kernel writes to it.
void store(const Run& run, char* stored, const Launcher& gpu) {
  static_assert(sizeof(KvCache) % sizeof(uint64_t) == 0 && sizeof(Tokens) % sizeof(uint64_t) == 0);
  const auto caches = std::as_bytes(run.caches);
  const auto tokens = std::as_bytes(run.tokens);
  std::vector<std::byte> bytes(caches.begin(), caches.end());
  bytes.insert(bytes.end(), tokens.begin(), tokens.end());
  Words piece{};
  for (size_t first = 0; first < bytes.size(); first += sizeof piece.words) {
    const size_t size = std::min(sizeof piece.words, bytes.size() - first);
    piece.destination = reinterpret_cast<uint64_t*>(stored + first);
    piece.count = static_cast<int64_t>(size / sizeof(uint64_t));
    std::memcpy(piece.words, &bytes[first], size);
    gpu.launch("store_words", 1, piece);
  }
}

}  // namespace

void matmul(const Matmul& job, const dw_executor& executor) {
  const Launcher gpu(executor.gpu, executor.stream);
  Direct{.target = gpu}.matmul(job);
}

void attend(const Attention& attention, const Tokens& tokens, const KvCache& cache,
            const dw_executor& executor) {
  const Launcher gpu(executor.gpu, executor.stream);
  Direct{.target = gpu}.attend({.attention = attention, .tokens = tokens, .cache = cache});
}

void run_program(const Program& program, const Run& run, const dw_executor& executor) {
  const Launcher gpu(executor.gpu, executor.stream);
  const Direct back_end{.target = gpu, .run = &run};
  back_end.map_rows(program.copy_in(run));
  program.run_steps(back_end, run);
  back_end.map_rows(program.copy_out(run));
}

int64_t Replays::stored_bytes(const Program& program) {
  return program.cache_count() * static_cast<int64_t>(sizeof(KvCache) + sizeof(Tokens));
}

const Graph* Replays::find_graph(const Program& program, const Run& run, const char* stored,
                                 const Launcher& gpu) {
  const auto [entry, is_new] = graphs_.try_emplace({run.tokens[0].batch, run.tokens[0].count});
  if (is_new) return nullptr;
  auto& found = entry->second;
  if (found) return found->get();
  try {
    auto graph = std::make_unique<Graph>(gpu);
    const BackEnd<Graph> back_end{.target = *graph, .run = &run, .stored = stored};
    program.run_steps(back_end, run);
    graph->finish();
    return found.emplace(std::move(graph)).get();
  } catch (const Error&) {
    return found.emplace().get();  // Plain launches need less memory, and report any real fault.
  }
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
  const Direct back_end{.target = gpu};
  store(run, stored, gpu);
  back_end.map_rows(program.copy_in(run));
  graph->replay(gpu);
  back_end.map_rows(program.copy_out(run));
  return true;
}

}  // namespace dw::cuda
