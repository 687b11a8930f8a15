// Chooses a matmul's method, and spreads it over threads. No result depends on the split.
#include "cpu/matmul.h"

#include <algorithm>
#include <utility>

#include "core/sizes.h"
#include "cpu/kernels/rowwise.h"

namespace dw::cpu {
namespace {

// Below this many multiplications, it costs more to wake a thread than the thread saves.
constexpr int64_t kSmallCall = 1 << 17;

constexpr int64_t kShortRows = 3;

// From so many rows on, copying the weights into panels pays.
constexpr int64_t kRowsForPanels = 32;
constexpr int64_t kRowsForPairs = 12;
constexpr int64_t kRowsForInt4Panels = 5;
constexpr int64_t kRowsForInt8Panels = 7;

// Returns the fewest outputs that a thread takes at a time.
int64_t grain_of(const Matmul& job, Method method, int64_t threads) {
  if (has_panels(method)) return kPanelGrain;
  // Each range starts its streams anew, so ranges are long, and as many for every thread.
  const int64_t least = grain_for(job.inputs);
  const int64_t most = least * (is_encoded(method) ? 64 : 16);
  const int64_t ranges = divide_up(job.outputs(), most * threads) * threads;
  return std::max(job.outputs() / ranges / 4, divide_up(least, 4)) * 4;
}

}  // namespace

Multiplier::Multiplier(const dw_executor& executor, Dtype model_type)
    : map_rows_(with_isa(executor, [](auto isa) { return &map_row_range<isa.value>; })),
      encode_row_(with_isa(executor, [](auto isa) { return &encode_row<isa.value>; })),
      matmul_columns_(with_isa(executor, [](auto isa) { return &matmul_columns<isa.value>; })),
      extensions_(extensions_of(executor)),
      model_type_(model_type) {}

Method Multiplier::method_for(const Matmul& job) const {
  const Weights& weights = job.matrices[0].weights;
  const bool may_pair = extensions_.bfloat16_pairs && model_type_ == Dtype::kBfloat16;
  if (weights.is_float()) {
    const bool has_pairs = weights.format == Format::kBfloat16 && job.inputs % 2 == 0;
    if (may_pair && has_pairs && job.rows >= kRowsForPairs) return Method::kPanelsOfPairs;
    return job.rows >= kRowsForPanels ? Method::kPanels : Method::kDots;
  }
  if (weights.format != Format::kMinifloats) {
    const int64_t many = weights.format == Format::kInt4 ? kRowsForInt4Panels : kRowsForInt8Panels;
    const bool is_few = job.rows < many && job.inputs <= kMostForIntegerDots;
    return is_few ? Method::kIntegerDots : Method::kIntegerPanels;
  }
  if (weights.minifloat.bits() != 8 || (weights.width | weights.group_size) % kFp8Unit != 0) {
    return Method::kDots;
  }
  if (may_pair && extensions_.byte_tables) return Method::kFp8DotsOfPairs;
  return weights.minifloat.is_e4m3() ? Method::kE4m3Dots : Method::kDots;
}

MatmulInput Multiplier::input_of(const Matmul& job) const {
  return {.values = job.input,
          .rows = job.rows,
          .width = job.inputs,
          .norm = job.norm,
          .method = method_for(job)};
}

void Multiplier::prepare(const MatmulInput& input, const Weights& weights, InputRows& rows,
                         platform::Team& team) const {
  if (input.is_ready()) {
    rows.data = reinterpret_cast<float*>(input.values.data) + (rows.first * rows.stride);
    return;
  }
  team.share(rows.count, grain_for(input.width), [&](int64_t first, int64_t last) {
    // Rows that are to be encoded pass through the spare end of the first, which stays in cache.
    float* const spare = rows.data + (first * rows.stride) + input.encoded_floats();
    for (int64_t row = first; row < last; ++row) {
      if (is_encoded(rows.method) && input.is_plain_float32()) {
        const Values own = input.values.from((rows.first + row) * input.width);
        encode_row_(weights, rows, row, reinterpret_cast<const float*>(own.data));
        continue;
      }
      float* const to = is_encoded(rows.method) ? spare : rows.data + (row * rows.stride);
      map_rows_(input.conversion(rows.first + row, to), 0, 1);
      if (is_encoded(rows.method)) encode_row_(weights, rows, row, to);
      if (rows.method == Method::kDots) std::fill(to + input.width, to + rows.stride, 0.0F);
    }
  });
}

void Multiplier::run(const Matmul& job, platform::Team& team, float* scratch) const {
  const MatmulInput input = input_of(job);
  const Weights& weights = job.matrices[0].weights;
  // Each thread converts a short input for itself, which is quicker than waiting for another.
  const bool is_short = job.rows <= kShortRows && input.scratch_floats() <= Scratch::kFew;
  Scratch own(0);
  input.for_each_pass(is_short ? own.data() : scratch, [&](InputRows rows) {
    rows.has_dot_products = extensions_.dot_products;
    if (!is_short) prepare(input, weights, rows, team);
    bool is_prepared = !is_short;
    team.share(job.outputs(), grain_of(job, input.method, team.size()),
               [&](int64_t first, int64_t last) {
                 if (!std::exchange(is_prepared, true)) {
                   platform::Team::Progress unused;
                   platform::Team alone(unused, 1);
                   prepare(input, weights, rows, alone);
                 }
                 matmul_columns_(job, rows, first, last);
               });
  });
}

void matmul(const Matmul& job, const dw_executor& executor) {
  const Multiplier multiplier(executor, job.input.type);
  Scratch scratch(multiplier.input_of(job).scratch_floats());
  const bool is_small = job.inputs * job.outputs() < kSmallCall / job.rows;
  platform::as_team(executor, is_small,
                    [&](platform::Team& team) { multiplier.run(job, team, scratch.data()); });
}

void transposed_matmul(const TransposedMatmul& job, const dw_executor& executor) {
  // A thread reads a piece of every row of weights, and short pieces load slowly.
  constexpr int64_t kGrain = 512;
  const auto kernel = with_isa(executor, [](auto isa) { return &transposed_columns<isa.value>; });
  const Multiplier multiplier(executor, job.input.type);
  const MatmulInput input{
      .values = job.input, .rows = job.rows, .width = job.inputs, .method = Method::kDots};
  Scratch scratch(input.scratch_floats());
  platform::as_team(executor, job.outputs < 2 * kGrain, [&](platform::Team& team) {
    input.for_each_pass(scratch.data(), [&](InputRows rows) {
      multiplier.prepare(input, {}, rows, team);
      team.share(job.outputs, kGrain,
                 [&](int64_t first, int64_t last) { kernel(job, rows, first, last); });
    });
  });
}

void expand_matrix(const Expansion& job, const dw_executor& executor) {
  const Weights weights = job.weights;
  const auto expand = [&](int64_t first, int64_t last) {
    for (int64_t output = first; output < last; ++output) {
      const WeightRow row = weights.row(output);
      const Values to = job.output.from(output * weights.width);
      for (int32_t column = 0; column < weights.width; ++column) {
        to.set(column, weights.at(row, column));
      }
    }
  };
  platform::parallel_ranges(executor, job.outputs, grain_for(weights.width), expand);
}

}  // namespace dw::cpu
