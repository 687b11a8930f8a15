// Tests of programs against double precision, of their argument checks and of their CUDA graphs.
#include <string>

#include "../emulator/emulator.h"
#include "harness.h"
#include "stack.h"

namespace test {
namespace {

const Case kStyles("programs of each style, a few tokens at a time", [](const auto& executor) {
  for (const Design& design : {
           Design{.style = Style::kGpt2, .head_size = 5},
           Design{.style = Style::kGpt2,
                  .type = DW_BFLOAT16,
                  .weight_type = DW_BFLOAT16,
                  .batch = 2,
                  .head_size = 8,
                  .past = 3},
           Design{
               .style = Style::kGpt2, .type = DW_FLOAT16, .weight_type = DW_INT8, .head_size = 3},
           Design{.style = Style::kLlama,
                  .type = DW_FLOAT16,
                  .weight_type = DW_FLOAT16,
                  .batch = 3,
                  .head_size = 18},
           Design{.style = Style::kGemma, .head_size = 6, .past = 700},  // several chunks
           Design{.style = Style::kGemma, .batch = 2},
           Design{.style = Style::kGptJ, .head_size = 8},
           Design{.style = Style::kWhisper, .batch = 2},
       }) {
    Stack stack(design);
    stack.check(stack.prepare(3), executor);
    stack.check(stack.prepare(1, /*moves=*/true), executor);
    stack.check(stack.prepare(1), executor);
  }
});

const Case kAligned("programs whose arrays allow wide loads", [](const auto& executor) {
  for (Design design : {
           Design{.style = Style::kGpt2, .head_size = 8, .past = 2100},  // in parts on a GPU
           Design{
               .style = Style::kLlama, .type = DW_FLOAT16, .weight_type = DW_INT4, .head_size = 16},
           Design{.style = Style::kLlama, .weight_type = DW_INT8, .batch = 2, .head_size = 24},
           Design{.style = Style::kGemma,
                  .type = DW_BFLOAT16,
                  .weight_type = DW_FLOAT16,
                  .head_size = 136,
                  .past = 150},
           Design{.style = Style::kWhisper, .type = DW_FLOAT16, .head_size = 8},
       }) {
    design.is_aligned = true;
    design.layers = 1;
    Stack stack(design);
    stack.check(stack.prepare(1, /*moves=*/true), executor);
    stack.check(stack.prepare(1), executor);
    stack.check(stack.prepare(3), executor);
  }
});

const Case kMixed("one step with matrices of different formats", [](const auto& executor) {
  Stack stack({.style = Style::kLlama, .batch = 2, .head_size = 8, .layers = 1});
  stack.steps[0].matrices[1] = stack.store.matrix(DW_INT8, 16, 32, /*has_bias=*/true);
  stack.steps[0].matrices[2] = stack.store.matrix(DW_FLOAT16, 16, 32, /*has_bias=*/false);
  stack.check(stack.prepare(2), executor);
});

const Case kPrompts("prompts of many tokens", Where::kCpu, [](const auto& executor) {
  for (Design design : {
           Design{.style = Style::kGpt2, .head_size = 37, .layers = 1},
           Design{.style = Style::kLlama, .type = DW_FLOAT16, .weight_type = DW_INT8, .past = 250},
           Design{.style = Style::kGemma, .batch = 2, .head_size = 6, .past = 30, .layers = 1},
           Design{.style = Style::kGptJ, .type = DW_BFLOAT16, .weight_type = DW_BFLOAT16},
           Design{.style = Style::kWhisper, .layers = 1},
       }) {
    design.room = 70;
    Stack stack(design);
    stack.check(stack.prepare(53), executor);
    stack.check(stack.prepare(17, /*moves=*/true), executor);
  }
});

void expect_refusal(dw_status status, const char* message) {
  expect(status == DW_BAD_ARGUMENT, message);
  expect(std::string(dw_last_error()).find(message) != std::string::npos, dw_last_error());
}

const Case kBadSteps("a bad program is refused", Where::kOnceAtStart, [](const auto& /*executor*/) {
  struct Fault {
    const char* message;
    size_t step;  // of Llama's five
    void (*make)(dw_program_step& step);
  };
  for (const Fault& fault : {
           Fault{"kind is 3", 0, [](auto& step) { step.kind = 3; }},
           Fault{"eps", 0, [](auto& step) { step.norm.eps = -1; }},
           Fault{"an output has 32", 0, [](auto& step) { step.is_output = 1; }},
           Fault{"do not divide", 1, [](auto& step) { step.heads.keys = 3; }},
           Fault{"head size", 1, [](auto& step) { step.heads.size = 257; }},
           Fault{"input has 32 columns", 1, [](auto& step) { step.heads.keys = 4; }},
           Fault{"goes by head", 1, [](auto& step) { step.heads.layout = DW_QKV_BY_HEAD; }},
           Fault{"no residual", 1, [](auto& step) { step.residual = 0; }},
           Fault{"input is 3", 2, [](auto& step) { step.input = 3; }},
           Fault{"a residual has 32", 2, [](auto& step) { step.residual = 1; }},
           Fault{"linear has 36", 3, [](auto& step) { --step.linear.outputs; }},
           Fault{"its own format", 3, [](auto& step) { step.linear.weights.type = DW_FLOAT16; }},
           Fault{"36 inputs", 4, [](auto& step) { --step.matrices[0].inputs; }},
           Fault{"no step is an output", 4, [](auto& step) { step.is_output = 0; }},
       }) {
    Stack stack({.style = Style::kLlama, .layers = 1});
    fault.make(stack.steps.at(fault.step));
    expect_refusal(stack.create(), fault.message);
    expect(!stack.program, "no program");
  }
});

const Case kBadRuns("a bad run is refused before any write", [](const auto& executor) {
  struct Fault {
    const char* message;
    void (*make)(dw_run& run, dw_tokens& tokens, dw_kv_cache& last);
  };
  for (const Fault& fault : {
           Fault{"capacity is 1", [](auto&, auto&, auto& last) { last.capacity = 1; }},
           Fault{"no memory", [](auto&, auto&, auto& last) { last.values = nullptr; }},
           Fault{"tokens is 1", [](auto&, auto&, auto& last) { last.tokens = 1; }},
           Fault{"old_keys and", [](auto&, auto&, auto& last) { last.old_keys = last.keys; }},
           Fault{"past is -1", [](auto&, auto& tokens, auto&) { tokens.past = -1; }},
           Fault{"batch is", [](auto&, auto& tokens, auto&) { tokens.batch = INT64_MAX; }},
           Fault{"go together", [](auto&, auto& tokens, auto&) { tokens.sin = {}; }},
           Fault{"rotary_size is 6", [](auto&, auto& tokens, auto&) { tokens.rotary_size = 6; }},
           Fault{"too small", [](auto& run, auto&, auto&) { --run.workspace_bytes; }},
           Fault{"cache_count", [](auto& run, auto&, auto&) { --run.cache_count; }},
           Fault{"token_count", [](auto& run, auto&, auto&) { run.token_count = 3; }},
           Fault{"not float32", [](auto& run, auto&, auto&) { run.input.type = DW_INT8; }},
       }) {
    Stack stack({.style = Style::kLlama});
    dw_run run = stack.prepare(2);  // NOLINT(misc-const-correctness): a fault changes it
    const dw_values keys{stack.caches[0].keys, DW_FLOAT32};
    const Doubles before = stack.store.read(keys);
    fault.make(run, stack.tokens[0], stack.caches.back());
    expect_refusal(dw_program_run(&run, &executor), fault.message);
    expect(stack.store.read(keys) == before, "the first layer's cache as it was");
  }
});

// Runs the stack with a workspace that stays, and returns the number of launches.
int64_t launches(Stack& stack, int64_t count, const dw_executor& executor) {
  dw_run run = stack.prepare(count, /*moves=*/count == 1);
  run.may_replay = 1;
  const int64_t before = emulator_launches();
  stack.check(run, executor);
  return emulator_launches() - before;
}

const Case kReplay("runs replay a graph, or do without", Where::kGpu, [](const auto& executor) {
  constexpr int64_t kAround = 3;  // the store, and the copies in and out
  constexpr int64_t kReplayed = kAround + 1;
  for (const char* failing :
       {"", "cuGraphCreate", "cuGraphAddKernelNode", "cuGraphInstantiateWithFlags"}) {
    Stack stack({.style = Style::kWhisper});
    const int64_t direct = kAround + std::ssize(stack.steps);
    if (*failing != 0) emulator_fail_once(failing, 2);
    expect(launches(stack, 2, executor) == direct, "no graph for a size that came once");
    expect(launches(stack, 1, executor) == direct, "nor for another");
    for (int again = 0; again < 2; ++again) {
      expect(launches(stack, 1, executor) == (*failing == 0 ? kReplayed : direct), failing);
      expect(launches(stack, 2, executor) == kReplayed, "a graph for each size");
    }
    stack.program.reset();
    expect(emulator_live_graphs() == 0 && emulator_context_depth() == 0, "nothing left behind");
  }
});

const Case kOverlap("a graph's kernels overlap, or do without", Where::kGpu, [](const auto& first) {
  dw_executor executor = first;
  executor.gpu = 6;  // compute capability 9.0
  for (const bool fails : {false, true}) {
    Stack stack({.style = Style::kGemma, .layers = 1});
    const int64_t before = emulator_programmatic_edges();
    if (fails) emulator_fail_once("cuGraphAddDependencies_v2", 801);
    launches(stack, 1, executor);
    expect(launches(stack, 1, executor) == 4, "a store, two copies and the graph");
    // All but the first step and the two norms, which do not wait by themselves
    expect(emulator_programmatic_edges() - before == (fails ? 0 : 4), "the edges");
  }
});

const Case kDeep("a deep stack's caches go in pieces", Where::kGpu, [](const auto& executor) {
  Stack stack({.style = Style::kGemma, .head_size = 2, .layers = 83});
  for (dw_program_step& step : stack.steps) {
    if (step.kind == DW_ROWS) step.norm.eps = 100;  // Small changes, so that errors do not grow.
  }
  launches(stack, 1, executor);
  expect(launches(stack, 1, executor) == 5, "two stores, two copies and the graph");
});

}  // namespace
}  // namespace test
