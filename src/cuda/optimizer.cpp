// Launches the CUDA optimizer kernels, with a step's tensors packed into as few launches as their
// arguments allow (multi-tensor apply).
#include "cuda/optimizer.h"

#include <algorithm>
#include <string_view>
#include <type_traits>
#include <vector>

#include "core/sizes.h"
#include "cuda/gpu.h"
#include "cuda/kernels/optimizer_arguments.h"
#include "math/adam.h"
#include "math/lion.h"

namespace dw::cuda {
namespace {

template <class Rule>
struct Launch {
  Tensors<Rule> tensors;
  int32_t blocks;
};

// Returns the kernel that applies a rule to these operands. For LAMB it is the last of three.
template <class Rule>
const char* kernel_for(const Operands& operands) {
  if (std::is_same_v<Rule, Lamb>) return "lamb_update";
  if (std::is_same_v<Rule, Lion>) return "lion_update";
  if (operands.has_blocks()) return "adam_update_blocks";
  return operands.is_stochastic ? "adam_update_stochastic" : "adam_update";
}

// Groups the updates into launches. A launch has one set of coefficients, so tensors that share
// them go together, wherever they stand in the step.
template <class Rule>
std::vector<Launch<Rule>> plan(std::span<const Update<Rule>> updates) {
  std::vector<Launch<Rule>> launches;
  for (size_t index = 0; index < updates.size(); ++index) {
    const Update<Rule>& update = updates[index];
    const auto blocks = static_cast<int32_t>(divide_up(update.operands.size, kChunkSize));
    const std::string_view kernel = kernel_for<Rule>(update.operands);
    const auto last = std::find_if(launches.rbegin(), launches.rend(), [&](const auto& launch) {
      return launch.tensors.rule == update.rule &&
             kernel == kernel_for<Rule>(launch.tensors.slots[0].operands);
    });
    const bool has_room = last != launches.rend() && last->tensors.count < kSlots &&
                          last->blocks <= INT32_MAX - blocks;
    auto& [tensors, total] = has_room ? *last : launches.emplace_back();
    tensors.rule = update.rule;
    tensors.slots[tensors.count++] = {
        .operands = update.operands, .first_block = total, .index = static_cast<int32_t>(index)};
    total += blocks;
  }
  return launches;
}

}  // namespace

template <class Rule>
void update(std::span<const Update<Rule>> updates, const dw_executor& executor) {
  const Launcher gpu(executor.gpu, executor.stream);
  for (const auto& [tensors, blocks] : plan(updates)) {
    gpu.launch(kernel_for<Rule>(tensors.slots[0].operands), blocks, tensors);
  }
}

template void update(std::span<const Update<Adam>>, const dw_executor&);
template void update(std::span<const Update<Lion>>, const dw_executor&);

// NOLINTNEXTLINE(readability-non-const-parameter): the kernel writes through it.
void update(std::span<const Update<Lamb>> updates, float* trust, void* workspace,
            const dw_executor& executor) {
  const Launcher gpu(executor.gpu, executor.stream);
  for (auto& [tensors, blocks] : plan(updates)) {
    tensors.norms = static_cast<BlockNorms*>(workspace);
    tensors.trust = trust;
    gpu.launch("lamb_measure", blocks, tensors);
    gpu.launch("lamb_trust", tensors.count, tensors);
    gpu.launch("lamb_update", blocks, tensors);
  }
}

int64_t workspace_bytes(int64_t size) {
  return divide_up(size, kChunkSize) * int64_t{sizeof(BlockNorms)};
}

}  // namespace dw::cuda
