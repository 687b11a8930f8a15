// The CPU optimizer kernels: SIMD loops that apply a rule to one chunk of a tensor.
#include "cpu/kernels/optimizer.h"

#include <array>
#include <type_traits>
#include <utility>

#include "cpu/kernels/parameters.h"
#include "math/adagrad.h"
#include "math/adam.h"
#include "math/lion.h"

namespace dw::cpu {
namespace {

using Elements = std::array<Element<Floats>, kBlockVectors>;

// A chunk's arrays, with their formats.
template <class Rule, bool kIsStochastic, class Param, class Grad, class State>
struct Arrays {
  Operands at;
  Param param;
  Grad grad;
  State state;

  [[nodiscard]] DW_INLINE Elements load(int64_t index, auto extent) const {
    const Block zero = zero_block();
    const Block params = extent.load(param, at.param, index);
    const Block grads = extent.load(grad, at.grad, index);
    const Block means = Rule::kHasMean ? extent.load(state, at.mean, index) : zero;
    const Block squares = Rule::kHasSquare ? extent.load(state, at.square, index) : zero;
    return per_vector([&](size_t i) {
      return Element<Floats>{
          .param = params[i], .grad = grads[i], .mean = means[i], .square = squares[i]};
    });
  }

  // Prefetches every array. The processor's own prefetcher stops at each page, and the long chain
  // through sqrt and divide keeps it from running ahead to the next loads.
  DW_INLINE void prefetch(int64_t index) const {
    prefetch_ahead(param, at.param, index);
    prefetch_ahead(grad, at.grad, index);
    if (Rule::kHasMean) prefetch_ahead(state, at.mean, index);
    if (Rule::kHasSquare) prefetch_ahead(state, at.square, index);
  }

  // Returns the block's random bits, or nothing if it rounds to nearest.
  [[nodiscard]] DW_INLINE auto noise(int64_t index) const {
    if constexpr (kIsStochastic) {
      return noise_at<Param>(at, index);
    } else {
      return nullptr;
    }
  }

  // Returns the values that `format` must store. `which` picks one of their Fractions.
  DW_INLINE static Block rounded(auto format, const Block& block, const auto& noise, auto which) {
    if constexpr (kIsStochastic) {
      return at_random(format, block, [&](size_t i) { return (noise[i].*which)(); });
    } else {
      return block;
    }
  }

  DW_INLINE void store_moments(int64_t index, auto extent, const Elements& values,
                               const auto& noise) const {
    if (at.is_copy_only) return;
    const Block means = per_vector([&](size_t i) { return values[i].mean; });
    const Block squares = per_vector([&](size_t i) { return values[i].square; });
    if (Rule::kHasMean) {
      extent.store(state, at.mean, index, rounded(state, means, noise, &Fractions<Bits>::mean));
    }
    if (Rule::kHasSquare) {
      extent.store(state, at.square, index,
                   rounded(state, squares, noise, &Fractions<Bits>::square));
    }
  }
};

// Returns body(arrays), with the operands' formats. The mixes of types that DeepSpeed passes get
// code of their own, and the rest use AnyFormat.
template <class Rule, class AllBfloat16, class Body>
DW_INLINE auto with_arrays(const Operands& operands, const Body& body) {
  const auto run = [&]<class Param, class Grad, class State>(auto is_stochastic, Param param,
                                                             Grad grad, State state) {
    return body(Arrays<Rule, is_stochastic(), Param, Grad, State>{
        .at = operands, .param = param, .grad = grad, .state = state});
  };
  const auto is = [&](Dtype param, Dtype state) {
    return operands.param_type == param && operands.grad_type == param &&
           operands.state_type == state;
  };
  using enum Dtype;
  const AnyFormat param{operands.param_type};
  const AnyFormat grad{operands.grad_type};
  const AnyFormat state{operands.state_type};
  if constexpr (kMayBeStochastic<Rule>) {
    if (operands.is_stochastic) {
      const TruncatedBfloat16 all;
      return is(kBfloat16, kBfloat16) ? run(std::true_type{}, all, all, all)
                                      : run(std::true_type{}, param, grad, state);
    }
  }
  constexpr std::false_type kNearest;
  if (is(kFloat32, kFloat32)) return run(kNearest, Float32{}, Float32{}, Float32{});
  if (is(kFloat16, kFloat32)) return run(kNearest, Float16{}, Float16{}, Float32{});
  if (is(kFloat16, kFloat16)) return run(kNearest, Float16{}, Float16{}, Float16{});
  if (is(kBfloat16, kFloat32)) return run(kNearest, Bfloat16{}, Bfloat16{}, Float32{});
  if (is(kBfloat16, kBfloat16)) return run(kNearest, AllBfloat16{}, AllBfloat16{}, AllBfloat16{});
  if (param.type == kFloat32 && state.type == kFloat32) {
    return run(kNearest, Float32{}, grad, Float32{});
  }
  return run(kNearest, param, grad, state);
}

// Applies a rule to a chunk, in two short loops over each tile: moments, then parameters.
// A processor looks ahead only so far, so one long loop would stall on the chain from load through
// sqrt and divide to store.
template <class Rule, class Arrays>
DW_INLINE void update_arrays(const Rule& rule, const Arrays& arrays) {
  // float32 is limited by memory instead, and does best with its four streams kept in step.
  constexpr int64_t kTileBlocks = std::is_same_v<decltype(arrays.param), Float32> ? 1 : 4;
  using Step = decltype(rule.advance(std::declval<Element<Floats>&>()));
  // NOLINTNEXTLINE(*-member-init): each is written before it is read.
  std::array<std::array<Step, kBlockVectors>, kTileBlocks> steps;
  std::array<decltype(arrays.noise(0)), kTileBlocks> noises;  // NOLINT(*-member-init): likewise

  const auto update_tile = [&](int64_t start, int64_t blocks, auto extent) DW_INLINED {
    for (int64_t block = 0; block < blocks; ++block) {
      const int64_t index = start + (block * kBlockSize);
      arrays.prefetch(index);
      Elements values = arrays.load(index, extent);
      steps[static_cast<size_t>(block)] =
          per_vector([&](size_t i) { return rule.advance(values[i]); });
      const auto& noise = noises[static_cast<size_t>(block)] = arrays.noise(index);
      arrays.store_moments(index, extent, values, noise);
    }
    for (int64_t block = 0; block < blocks; ++block) {
      const int64_t index = start + (block * kBlockSize);
      const auto& step = steps[static_cast<size_t>(block)];
      const Block params = extent.load(arrays.param, arrays.at.param, index);
      const Block moved = per_vector([&](size_t i) { return rule.moved(params[i], step[i]); });
      const auto& noise = noises[static_cast<size_t>(block)];
      store_params(arrays.at, arrays.param, index, extent,
                   Arrays::rounded(arrays.param, moved, noise, &Fractions<Bits>::param));
    }
  };

  const int64_t whole = arrays.at.size / kBlockSize;
  for (int64_t block = 0; block < whole; block += kTileBlocks) {
    update_tile(block * kBlockSize, whole - block < kTileBlocks ? whole - block : kTileBlocks,
                Whole{});
  }
  if (const int64_t rest = arrays.at.size % kBlockSize; rest > 0) {
    update_tile(whole * kBlockSize, 1, Partial{rest});
  }
}

// Clears the lanes past an array's end, where 0 / 0 may have given NaN.
DW_INLINE Block within(Whole /*extent*/, const Block& block) { return block; }
DW_INLINE Block within(Partial extent, const Block& block) {
  return extent.load(Float32{}, reinterpret_cast<const char*>(&block), 0);
}

DW_INLINE Floats add_squares(Floats sum, const Block& block) {
  Floats squares(0.0F);
  for (const Floats& values : block) squares = xsimd::fma(values, values, squares);
  return sum + squares;
}

}  // namespace

template <Isa kIsa, class Rule>
DW_FLATTEN void update_chunk(const Rule& rule, const Operands& operands) {
  const Rule local = rule;  // Stores through char* would otherwise force it to be read again.
  with_arrays<Rule, InterleavedBfloat16>(operands,
                                         [&](const auto arrays) { update_arrays(local, arrays); });
  finish_copy(operands);
}

template <Isa kIsa>
DW_FLATTEN LambNorms measure_chunk(const Lamb& rule, const Operands& operands) {
  Floats params(0.0F);
  Floats directions(0.0F);
  with_arrays<Lamb, Bfloat16>(operands, [&](const auto arrays) {
    for_each_block(arrays.at.size, [&](int64_t index, auto extent) {
      arrays.prefetch(index);
      Elements values = arrays.load(index, extent);
      params = add_squares(params, per_vector([&](size_t i) { return values[i].param; }));
      const Block direction = per_vector(
          [&](size_t i) { return rule.direction(values[i].param, rule.advance(values[i])); });
      directions = add_squares(directions, within(extent, direction));
    });
  });
  return {.param = xsimd::reduce_add(params), .direction = xsimd::reduce_add(directions)};
}

template void update_chunk<kThisIsa>(const Adam&, const Operands&);
template void update_chunk<kThisIsa>(const AdamRollback&, const Operands&);
template void update_chunk<kThisIsa>(const Adagrad&, const Operands&);
template void update_chunk<kThisIsa>(const Lion&, const Operands&);
template void update_chunk<kThisIsa>(const Lamb&, const Operands&);
template LambNorms measure_chunk<kThisIsa>(const Lamb&, const Operands&);

}  // namespace dw::cpu
