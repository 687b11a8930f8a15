// Converts a CPU matmul's input to normalized rows, a pass at a time.
#include "cpu/matmul_input.h"

#include "core/sizes.h"

namespace dw::cpu {
namespace {

constexpr int64_t kLineFloats = 16;

// Returns how many floats an address lies past the start of a cache line.
int64_t past_a_line(const void* address) {
  return static_cast<int64_t>(reinterpret_cast<uintptr_t>(address) / sizeof(float) % kLineFloats);
}

}  // namespace

int64_t grain_for(int64_t values) { return divide_up(8192, std::max<int64_t>(values, 1)); }

Scratch::Scratch(int64_t floats) : memory_(static_cast<size_t>(floats + kLineFloats)) {}

float* Scratch::data() { return memory_.data() + (kLineFloats - past_a_line(memory_.data())); }

Dtype MatmulInput::type() const {
  return method == Method::kPanelsOfPairs ? Dtype::kBfloat16 : Dtype::kFloat32;
}

int64_t MatmulInput::stride() const {
  return divide_up(width, kLineFloats * per_float()) * kLineFloats;
}

// Passes are of equal size, in whole register tiles. Dot products read whole rows again and again,
// so those must fit in a core's L2 cache.
int64_t MatmulInput::rows_per_pass() const {
  const bool is_for_panels = method != Method::kDots;
  const int64_t tile = is_for_panels ? 12 : 3;
  const int64_t most =
      is_for_panels ? kPanelRows : std::clamp<int64_t>((1 << 16) / stride(), 18, kDotRows);
  return rows <= most ? rows : divide_up(rows, tile * divide_up(rows, most)) * tile;
}

bool MatmulInput::is_ready() const {
  return !norm.gain && values.type == type() && width == stride() * per_float() &&
         reinterpret_cast<uintptr_t>(values.data) % (kLineFloats * sizeof(float)) == 0;
}

Rowwise MatmulInput::conversion_to(const InputRows& pass) const {
  const NormedRows conversion{.rows = pass.count,
                              .width = width,
                              .input = values.from(pass.first * width),
                              .norm = norm,
                              .output = {reinterpret_cast<char*>(pass.data), type()}};
  Rowwise job = conversion.as_rowwise();
  job.output.strides.inner = pass.stride * per_float();
  return job;
}

}  // namespace dw::cpu
