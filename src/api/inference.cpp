// The entry points for inference: matmul, attention and whole decode steps.
#include "cpu/inference.h"

#include <algorithm>
#include <array>
#include <new>
#include <string>
#include <vector>

#include "api/arrays.h"
#include "api/counters.h"
#include "api/layers.h"
#include "api/status.h"
#include "cuda/inference.h"

struct dw_replay : dw::cuda::Replay {};

namespace dw {
namespace {

// The bytes at the start of the workspace that hold a cuda::Step, for CUDA graph replay.
constexpr int64_t kStepBytes = divide_up(sizeof(cuda::Step), 16) * 16;

int64_t workspace_bytes(const Layer& layer, int64_t rows) {
  const int64_t widest =
      std::max({layer.width, layer.heads.input_width(), layer.activated.outputs});
  checked_size("the workspace", checked_count("rows", rows), widest);
  return kStepBytes + (layer.workspace_floats(rows) * 4);
}

// Returns a key of all that a CUDA graph of this step depends on. Equal keys can share a graph.
std::string replay_key(const dw_decoding& given, int32_t gpu) {
  const auto number = [](const void* pointer) { return reinterpret_cast<int64_t>(pointer); };
  const std::array<int64_t, 8> fixed{gpu,
                                     given.tokens.batch,
                                     given.tokens.count,
                                     number(given.input.data),
                                     given.input.type,
                                     number(given.outputs.data),
                                     given.outputs.type,
                                     number(given.workspace)};
  std::string key(reinterpret_cast<const char*>(fixed.data()), sizeof fixed);
  return key.append(reinterpret_cast<const char*>(given.layers),
                    static_cast<size_t>(given.layer_count) * sizeof(dw_layer));
}

void decode(const dw_decoding& given, const dw_executor& executor) {
  const int64_t count = checked_count("layer_count", given.layer_count, 1, kMaxLayers);
  if (given.layers == nullptr || given.caches == nullptr) refuse("layers or caches is null");
  const Tokens tokens = checked_tokens(given.tokens);
  if (tokens.old_keys && count > 1) refuse("old_keys is for one layer");
  if (given.workspace == nullptr || reinterpret_cast<uintptr_t>(given.workspace) % 16 != 0) {
    refuse("workspace is null, or not aligned to 16 bytes");
  }
  std::vector<Layer> layers;
  std::vector<KvCache> caches;
  layers.reserve(static_cast<size_t>(count));
  for (int64_t i = 0; i < count; ++i) {
    const Layer& layer = layers.emplace_back(checked_layer(given.layers[i]));
    caches.push_back(checked_kv_cache(given.caches[i], layer.heads, tokens));
    if (layer.width != layers[0].width) refuse("the layers differ in width");
    if (given.workspace_bytes < workspace_bytes(layer, tokens.rows()))
      refuse("workspace is too small");
  }
  const Decoding decoding{
      .layers = layers.data(),
      .layer_count = count,
      .rows = tokens.rows(),
      .input = required_values("input", given.input),
      .outputs = required_values("outputs", given.outputs),
      .workspace = {static_cast<char*>(given.workspace) + kStepBytes, Dtype::kFloat32}};

  if (executor.gpu == DW_CPU) {
    cpu::decode(decoding, tokens, caches.data(), executor);
  } else if (given.replay != nullptr &&
             given.replay->run(replay_key(given, executor.gpu), decoding, tokens, caches.data(),
                               static_cast<cuda::Step*>(given.workspace), executor)) {
    ++graph_replays;
  } else {
    cuda::decode(decoding, tokens, caches.data(), executor);
  }
}

}  // namespace
}  // namespace dw

dw_status dw_matmul(const dw_matmul_job* job, const dw_executor* executor) {
  return dw::counted(job, executor, [&](bool on_cpu) {
    dw::Matmul checked{};
    checked.rows = dw::checked_count("rows", job->rows);
    checked.inputs = job->matrix.inputs;
    checked.matrices[0] = dw::required_matrix("matrix", job->matrix, checked.inputs);
    checked.input = dw::required_values("input", job->input);
    checked.output = dw::required_values("output", job->output);
    dw::checked_size("input or output", checked.rows, std::max(checked.inputs, checked.outputs()));
    (on_cpu ? dw::cpu::matmul : dw::cuda::matmul)(checked, *executor);
  });
}

dw_status dw_attend(const dw_attention* attention, const dw_executor* executor) {
  return dw::counted(attention, executor, [&](bool on_cpu) {
    const dw::Attention checked{.heads = dw::checked_heads(attention->heads),
                                .input = dw::required_values("input", attention->input),
                                .output = dw::required_values("output", attention->output)};
    const dw::Tokens tokens = dw::checked_tokens(attention->tokens);
    const dw::KvCache cache = dw::checked_kv_cache(attention->cache, checked.heads, tokens);
    (on_cpu ? dw::cpu::attend : dw::cuda::attend)(checked, tokens, cache, *executor);
  });
}

dw_replay* dw_create_replay() { return new (std::nothrow) dw_replay; }

void dw_destroy_replay(dw_replay* replay) { delete replay; }

dw_status dw_decode_workspace(const dw_layer* layer, int64_t rows, int64_t* bytes) {
  return dw::guarded([&] {
    if (layer == nullptr || bytes == nullptr) dw::refuse("layer or bytes is null");
    *bytes = dw::workspace_bytes(dw::checked_layer(*layer), rows);
  });
}

dw_status dw_decode(const dw_decoding* decoding, const dw_executor* executor) {
  return dw::counted(decoding, executor,
                     [&](bool /*on_cpu*/) { dw::decode(*decoding, *executor); });
}
