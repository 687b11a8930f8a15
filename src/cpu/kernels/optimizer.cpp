#include "cpu/kernels/optimizer.h"

#include "cpu/kernels/formats.h"
#include "math/adagrad.h"
#include "math/adam.h"
#include "math/lion.h"

namespace dw::cpu {
namespace {

struct Elements {
  Element<Floats> first;
  Element<Floats> second;
};

// A chunk's arrays, with their formats.
template <class Rule, class Param, class Grad, class State>
struct Arrays {
  Operands at;
  Param param;
  Grad grad;
  State state;

  [[nodiscard]] DW_INLINE Elements load(int64_t index, auto extent) const {
    const Block zero{Floats(0.0F), Floats(0.0F)};
    const Block params = extent.load(param, at.param, index);
    const Block grads = extent.load(grad, at.grad, index);
    const Block means = Rule::kHasMean ? extent.load(state, at.mean, index) : zero;
    const Block squares = Rule::kHasSquare ? extent.load(state, at.square, index) : zero;
    return {{params.first, grads.first, means.first, squares.first},
            {params.second, grads.second, means.second, squares.second}};
  }

  DW_INLINE void store(int64_t index, auto extent, const Elements& values) const {
    const auto& [first, second] = values;
    extent.store(param, at.param, index, {first.param, second.param});
    if (Rule::kHasMean) extent.store(state, at.mean, index, {first.mean, second.mean});
    if (Rule::kHasSquare) extent.store(state, at.square, index, {first.square, second.square});
  }
};

// The mixes of types that DeepSpeed passes get code of their own.
template <class Rule, class AllBfloat16, class Body>
DW_INLINE auto with_arrays(const Operands& operands, const Body& body) {
  const auto run = [&]<class Param, class Grad, class State>(Param param, Grad grad, State state) {
    return body(Arrays<Rule, Param, Grad, State>{operands, param, grad, state});
  };
  const auto is = [&](Dtype param, Dtype state) {
    return operands.param_type == param && operands.grad_type == param &&
           operands.state_type == state;
  };
  using enum Dtype;
  if (is(kFloat32, kFloat32)) return run(Float32{}, Float32{}, Float32{});
  if (is(kFloat16, kFloat32)) return run(Float16{}, Float16{}, Float32{});
  if (is(kFloat16, kFloat16)) return run(Float16{}, Float16{}, Float16{});
  if (is(kBfloat16, kFloat32)) return run(Bfloat16{}, Bfloat16{}, Float32{});
  if (is(kBfloat16, kBfloat16)) return run(AllBfloat16{}, AllBfloat16{}, AllBfloat16{});
  return run(AnyFormat{operands.param_type}, AnyFormat{operands.grad_type},
             AnyFormat{operands.state_type});
}

void write_copy(const Operands operands) {
  for_each_block(operands.size, [&](int64_t index, auto extent) {
    const Block params = extent.load(AnyFormat{operands.param_type}, operands.param, index);
    extent.store(AnyFormat{operands.copy_type}, operands.copy, index, params);
  });
}

// Clears the lanes past an array's end, where 0 / 0 may have given NaN.
DW_INLINE Block within(Whole /*extent*/, const Block& block) { return block; }
DW_INLINE Block within(Partial extent, const Block& block) {
  return extent.load(Float32{}, reinterpret_cast<const char*>(&block), 0);
}

DW_INLINE Floats add_squares(Floats sum, const Block& block) {
  return sum + xsimd::fma(block.first, block.first, block.second * block.second);
}

}  // namespace

template <Isa kIsa, class Rule>
[[gnu::flatten]] void update_chunk(const Rule& rule, const Operands& operands) {
  const Rule local = rule;  // Stores through char* would otherwise force it to be read again.
  with_arrays<Rule, InterleavedBfloat16>(operands, [&](const auto arrays) {
    for_each_block(arrays.at.size, [&](int64_t index, auto extent) {
      Elements values = arrays.load(index, extent);
      local.apply(values.first);
      local.apply(values.second);
      arrays.store(index, extent, values);
    });
  });
  if (operands.copy != nullptr) write_copy(operands);
}

template <Isa kIsa>
[[gnu::flatten]] LambNorms measure_chunk(const Lamb& rule, const Operands& operands) {
  Floats params(0.0F);
  Floats directions(0.0F);
  with_arrays<Lamb, Bfloat16>(operands, [&](const auto arrays) {
    for_each_block(arrays.at.size, [&](int64_t index, auto extent) {
      auto [first, second] = arrays.load(index, extent);
      params = add_squares(params, {first.param, second.param});
      directions =
          add_squares(directions, within(extent, {rule.advance(first), rule.advance(second)}));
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
