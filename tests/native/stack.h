// Random stacks of layers as programs, and a double-precision interpreter for them.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "reference.h"

namespace test {

// The layers of a test stack. Between them they use every option of a step.
enum class Style : uint8_t {
  kGpt2,     // layer norms, biases, and one matrix for queries, keys and values
  kLlama,    // RMS norms, GQA, RoPE and a gated MLP
  kGemma,    // Llama's, and a norm after each half, norms of heads, a soft cap and a window
  kGptJ,     // inputs that go by head, and RoPE on pairs in a part of each head
  kWhisper,  // GPT-2's, and cross-attention
};

struct Design {
  Style style;
  int64_t type = DW_FLOAT32;
  int64_t weight_type = DW_FLOAT32;
  int64_t batch = 1;
  int64_t head_size = 4;
  int64_t past = 0;  // positions of random keys and values that the KV cache starts with
  int64_t layers = 2;
  int64_t room = 16;        // for new tokens in the KV cache
  bool is_aligned = false;  // every array and every width, for 128-bit loads
};

// A stack of random layers with their KV caches.
class Stack {
 public:
  explicit Stack(const Design& design);

  // Creates the program from `steps`.
  dw_status create();

  // Returns a run with new random input for `count` tokens of each sequence. If the caches move,
  // they get new memory, and the run is given the old.
  dw_run prepare(int64_t count, bool moves = false);

  // Runs it, and compares every layer's output with the reference.
  void check(const dw_run& run, const dw_executor& executor);

  Store store;
  std::vector<dw_program_step> steps;
  std::vector<dw_kv_cache> caches;
  std::vector<dw_tokens> tokens;  // for self-attention, and then for any cross-attention
  std::unique_ptr<dw_program, decltype(&dw_program_destroy)> program{nullptr, dw_program_destroy};

 private:
  int64_t add(dw_program_step step, int64_t input, int64_t residual = DW_NO_BUFFER);
  int64_t add_half(const dw_matrix& matrix, int64_t input, int64_t residual);
  int64_t add_attention(const dw_heads& heads, int64_t x);
  int64_t add_mlp(int64_t x);
  dw_matrix matrix(int64_t outputs, int64_t inputs);
  dw_norm norm(int64_t width);
  void* cache_memory(int64_t capacity);

  [[nodiscard]] double tolerance() const;
  Doubles expected_row(int64_t row, Doubles input);
  Doubles expected_attention(const dw_heads& heads, const dw_kv_cache& cache, int64_t row,
                             const Doubles& input);

  Design design_;
  bool is_gated_;
  int64_t width_;
  int64_t key_heads_;
  int64_t length_;
  std::vector<char> workspace_;
};

}  // namespace test
