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

// NOLINTNEXTLINE(*-member-init): only what was written is read.
Scratch::Scratch(int64_t floats) {
  if (floats <= std::ssize(few_)) return;
  // NOLINTNEXTLINE(*-avoid-c-arrays)
  many_ = std::make_unique_for_overwrite<float[]>(static_cast<size_t>(floats + kLineFloats));
}

float* Scratch::data() {
  return many_ ? many_.get() + (kLineFloats - past_a_line(many_.get())) : few_.data();
}

Dtype MatmulInput::type() const {
  return method == Method::kPanelsOfPairs ? Dtype::kBfloat16 : Dtype::kFloat32;
}

int64_t MatmulInput::encoded_floats() const {
  return is_encoded(method) ? (divide_up(width, kEncodedUnit) * kEncodedUnit) + kLineFloats : 0;
}

int64_t MatmulInput::stride() const {
  return encoded_floats() + (divide_up(width, kLineFloats * per_float()) * kLineFloats);
}

// Passes are of equal size, in whole register tiles. Dot products read whole rows again and again,
// so those must fit in a core's L2 cache.
int64_t MatmulInput::rows_per_pass() const {
  const bool is_for_panels = has_panels(method);
  const int64_t tile = is_for_panels ? 24 : 6;
  const int64_t most =
      is_for_panels ? kPanelRows : std::clamp<int64_t>((1 << 16) / stride(), 18, kDotRows);
  return rows <= most ? rows : divide_up(rows, tile * divide_up(rows, most)) * tile;
}

bool MatmulInput::is_ready() const {
  return !norm.gain && values.type == type() && width == stride() * per_float() &&
         reinterpret_cast<uintptr_t>(values.data) % (kLineFloats * sizeof(float)) == 0;
}

// NOLINTNEXTLINE(readability-non-const-parameter): the job writes to it.
Rowwise MatmulInput::conversion(int64_t row, float* to) const {
  const NormedRows job{.rows = 1,
                       .width = width,
                       .input = values.from(row * width),
                       .norm = norm,
                       .output = {reinterpret_cast<char*>(to), type()}};
  return job.as_rowwise();
}

}  // namespace dw::cpu
