// Argument checks for a decoder layer: its matrices, norms, heads, tokens and KV cache.
#include "api/layers.h"

#include <cmath>
#include <string>

#include "api/arrays.h"
#include "core/error.h"

namespace dw {
namespace {

static_assert(kMaxHeadSize == DW_MAX_HEAD_SIZE && kMaxLayers == DW_MAX_LAYERS);

constexpr int64_t kMaxHeads = 1 << 16;

void require_equal(const char* name, const char* what, int64_t given, int64_t needed) {
  if (given == needed) return;
  refuse(std::string(name) + " has " + std::to_string(given) + " " + what +
         ", but the layer needs " + std::to_string(needed));
}

Matrix optional_matrix(const char* name, const dw_matrix& given, int64_t inputs) {
  return given.outputs == 0 ? Matrix{} : required_matrix(name, given, inputs);
}

Norm checked_norm(const dw_norm& given) {
  return {.function = static_cast<Function>(
              checked_count("a norm", given.function, DW_LAYER_NORM, DW_RMS_NORM)),
          .eps = checked_eps(given.eps),
          .gain = required_values("a norm's gain", given.gain),
          .shift = optional_values("a norm's shift", given.shift)};
}

}  // namespace

float checked_eps(double eps) {
  if (!std::isfinite(eps) || eps < 0)
    refuse("eps is " + std::to_string(eps) + ", but must be 0 or more");
  return static_cast<float>(eps);
}

Matrix required_matrix(const char* name, const dw_matrix& given, int64_t inputs) {
  checked_size(name, checked_count("outputs", given.outputs),
               checked_count("inputs", given.inputs));
  require_equal(name, "inputs", given.inputs, inputs);
  return {.weights = required_values(name, given.weights, Holds::kFloatsOrInt8),
          .scales = optional_values("scales", given.scales),
          .bias = optional_values("bias", given.bias),
          .outputs = given.outputs};
}

Heads checked_heads(const dw_heads& given) {
  const Heads heads{
      .queries = static_cast<int32_t>(checked_count("heads", given.queries, 1, kMaxHeads)),
      .keys = static_cast<int32_t>(checked_count("heads of keys", given.keys, 1, kMaxHeads)),
      .size = static_cast<int32_t>(checked_count("head size", given.size, 1, kMaxHeadSize)),
      .scale = static_cast<float>(given.scale)};
  if (heads.queries % heads.keys != 0) refuse("the heads of keys do not divide those of queries");
  if (!std::isfinite(heads.scale)) refuse("the scale of the scores is not finite");
  return heads;
}

Tokens checked_tokens(const dw_tokens& given) {
  const Tokens tokens{.batch = checked_count("batch", given.batch),
                      .count = checked_count("count", given.count),
                      .past = checked_count("past", given.past, 0),
                      .is_causal = given.is_causal != 0,
                      .cache_type = checked_dtype("cache_type", given.cache_type),
                      .mask = optional_view("mask", given.mask, Holds::kFloatsOrBool),
                      .cos = optional_dense_rows("cos", given.cos),
                      .sin = optional_dense_rows("sin", given.sin),
                      .old_keys = optional_dense_rows("old_keys", given.old_keys),
                      .old_values = optional_dense_rows("old_values", given.old_values)};
  if (!tokens.cos != !tokens.sin) refuse("cos and sin go together");
  if (!tokens.old_keys != !tokens.old_values) refuse("old_keys and old_values go together");
  if (tokens.old_keys && (tokens.old_keys.values.type != tokens.cache_type ||
                          tokens.old_values.values.type != tokens.cache_type)) {
    refuse("old_keys or old_values is not of cache_type");
  }
  return tokens;
}

KvCache checked_kv_cache(const dw_kv_cache& given, const Heads& heads, const Tokens& tokens) {
  if (given.keys == nullptr || given.values == nullptr) refuse("the cache has no memory");
  if (tokens.cos && heads.size % 2 != 0) refuse("rotary positions need an even head size");
  checked_count("capacity", given.capacity, tokens.past + tokens.count);
  checked_size("the cache", tokens.batch * given.capacity, int64_t{heads.keys} * heads.size);
  checked_size("input", tokens.rows(), heads.input_width());
  return {.keys = static_cast<char*>(given.keys),
          .values = static_cast<char*>(given.values),
          .capacity = given.capacity};
}

Layer checked_layer(const dw_layer& given) {
  Layer layer{};
  layer.width = given.down.outputs;
  layer.attention_norm = checked_norm(given.attention_norm);
  layer.heads = checked_heads(given.heads);
  int64_t outputs = 0;
  for (int i = 0; i < kMatrices; ++i) {
    layer.qkv[i] = optional_matrix("qkv", given.qkv[i], layer.width);
    outputs += layer.qkv[i].outputs;
  }
  require_equal("qkv", "outputs", outputs, layer.heads.input_width());
  layer.projection = required_matrix("projection", given.projection, layer.context_width());
  require_equal("projection", "outputs", layer.projection.outputs, layer.width);
  layer.mlp_norm = checked_norm(given.mlp_norm);
  layer.activated = required_matrix("activated", given.activated, layer.width);
  layer.linear = optional_matrix("linear", given.linear, layer.width);
  if (layer.linear.outputs != 0) {
    require_equal("linear", "outputs", layer.linear.outputs, layer.activated.outputs);
    if (layer.linear.weights.type != layer.activated.weights.type) {
      refuse("linear and activated differ in type");
    }
  }
  layer.activation =
      static_cast<Function>(checked_count("activation", given.activation, 0, DW_SILU));
  layer.down = required_matrix("down", given.down, layer.activated.outputs);
  return layer;
}

}  // namespace dw
