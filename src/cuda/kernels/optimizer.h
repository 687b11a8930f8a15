// The loop that every optimizer kernel runs. A block takes one chunk of one tensor.
#pragma once

#include "cuda/kernels/octets.h"
#include "cuda/kernels/optimizer_arguments.h"
#include "math/element.h"

namespace dw::cuda {

// One block's part of a tensor.
struct Chunk {
  Operands operands;
  int32_t index;  // the parameter's place in the step
};

// Finds this block's chunk, by binary search over the launch's tensors.
template <class Rule>
DW_INLINE Chunk this_blocks_chunk(const Tensors<Rule>& tensors) {
  const auto block = static_cast<int32_t>(blockIdx.x);
  int low = 0;
  for (int high = tensors.count; high - low > 1;) {
    const int middle = (low + high) / 2;
    const bool is_past = tensors.slots[middle].first_block > block;
    high = select(is_past, middle, high);
    low = select(is_past, low, middle);
  }
  const Slot slot = tensors.slots[low];
  return {slot.operands.slice((block - slot.first_block) * kChunkSize, kChunkSize), slot.index};
}

template <class Width>
struct Elements {
  Element<float> lanes[Width::kCount];  // NOLINT(*-avoid-c-arrays)
};

template <class Rule, class Width>
DW_INLINE Elements<Width> load(const Operands& at, int64_t index) {
  const auto params = Width::load(at.param, at.param_type, index);
  const auto grads = Width::load(at.grad, at.grad_type, index);
  const auto means = Rule::kHasMean ? Width::load(at.mean, at.state_type, index) : grads;
  const auto squares = Rule::kHasSquare ? Width::load(at.square, at.state_type, index) : grads;
  Elements<Width> values{};
  for (int lane = 0; lane < Width::kCount; ++lane) {
    values.lanes[lane] = {
        .param = Width::unpack(params, at.param_type, lane),
        .grad = Width::unpack(grads, at.grad_type, lane),
        .mean = Width::unpack(means, at.state_type, lane),
        .square = Width::unpack(squares, at.state_type, lane),
    };
  }
  return values;
}

// Rounds the bfloat16 results of the value at `index` stochastically, so that they store exactly.
DW_INLINE void round_at_random(const Operands& at, int64_t index, Element<float>& element) {
  const auto fractions = at.fractions_at(static_cast<uint32_t>(index));
  if (at.param_type == Dtype::kBfloat16) {
    element.param = truncate_to_bfloat16(element.param, fractions.param());
  }
  if (at.state_type == Dtype::kBfloat16) {
    element.mean = truncate_to_bfloat16(element.mean, fractions.mean());
    element.square = truncate_to_bfloat16(element.square, fractions.square());
  }
}

template <class Width>
DW_INLINE void store_copy(const Operands& at, int64_t index, const Elements<Width>& values) {
  const auto& lanes = values.lanes;
  if (at.copy == nullptr) return;
  Width::store(at.copy, at.copy_type, index, [&](int i) {
    // The copy must match the parameter as it was stored, not as it was computed.
    const bool is_exact = at.param_type == Dtype::kFloat32;
    return is_exact ? lanes[i].param : widen(narrow(lanes[i].param, at.param_type), at.param_type);
  });
}

template <class Rule, class Width>
DW_INLINE void store(const Operands& at, int64_t index, const Elements<Width>& values) {
  const auto& lanes = values.lanes;
  Width::store(at.param, at.param_type, index, [&](int i) { return lanes[i].param; });
  if (Rule::kHasMean) {
    Width::store(at.mean, at.state_type, index, [&](int i) { return lanes[i].mean; });
  }
  if (Rule::kHasSquare) {
    Width::store(at.square, at.state_type, index, [&](int i) { return lanes[i].square; });
  }
  store_copy(at, index, values);
}

// Calls body(width, index) for this thread's share: four values at a time where every array is
// aligned for that, and one at a time for the rest.
template <class Body>
DW_INLINE void for_each_index(const Operands& at, const Body& body) {
  const bool is_aligned =
      FourValues::fits(at.param, at.param_type) && FourValues::fits(at.grad, at.grad_type) &&
      FourValues::fits(at.mean, at.state_type) && FourValues::fits(at.square, at.state_type) &&
      FourValues::fits(at.copy, at.copy_type);
  const auto size = static_cast<int>(at.size);
  const auto thread = static_cast<int>(threadIdx.x);
  const int in_fours = is_aligned ? size / 4 * 4 : 0;
  for (int index = 4 * thread; index < in_fours; index += 4 * kThreads) body(FourValues{}, index);
  for (int index = in_fours + thread; index < size; index += kThreads) body(OneValue{}, index);
}

// Applies a rule to one chunk.
template <class Rule, bool kMayRound = kMayBeStochastic<Rule>>
DW_INLINE void update(const Rule rule, const Operands& at) {
  for_each_index(at, [&](auto width, int64_t index) {
    auto values = load<Rule, decltype(width)>(at, index);
    DW_UNROLL
    for (int lane = 0; lane < width.kCount; ++lane) {
      Element<float>& element = values.lanes[lane];
      const auto step = rule.advance(element);
      element.param = rule.moved(element.param, step);
      if (kMayRound && at.is_stochastic) round_at_random(at, index + lane, element);
    }
    store<Rule>(at, index, values);
  });
}

// Whether the arrays all have this type and hold whole, aligned octets, with no copy to make.
DW_INLINE bool are_octets_of(Dtype type, const Operands& at) {
  return at.param_type == type && at.grad_type == type && at.state_type == type &&
         at.copy == nullptr && at.size % kOctet == 0 && starts_an_octet(at.param) &&
         starts_an_octet(at.grad) && starts_an_octet(at.mean) && starts_an_octet(at.square);
}

// Applies a rule with two moments to a chunk for which are_octets_of(kType) holds. With 16-bit
// types, update() has too few bytes in flight and too many branches to reach the memory's limit.
template <Dtype kType, bool kRounds = false, class Rule>
DW_INLINE void update_octets(const Rule rule, const Operands& at) {
  DW_ROLLED
  for (int index = this_thread() * kOctet; index < at.size; index += kThreads * kOctet) {
    const Octets<1> octet = octet_at(index);
    Element<Octets<1>::Floats> element{.param = octet.load(at.param, kType),
                                       .grad = octet.load(at.grad, kType),
                                       .mean = octet.load(at.mean, kType),
                                       .square = octet.load(at.square, kType)};
    const auto step = rule.advance(element);
    if constexpr (kRounds) {
      element.param = rule.moved(element.param, step);
      DW_UNROLL
      for (int lane = 0; lane < kOctet; ++lane) {
        const auto fractions = at.fractions_at(static_cast<uint32_t>(index + lane));
        const auto round = [&](auto& values, uint32_t fraction) {
          values.lanes[lane] = truncate_to_bfloat16(values[lane], fraction);
        };
        round(element.param, fractions.param());
        round(element.mean, fractions.mean());
        round(element.square, fractions.square());
      }
    }
    octet.store(at.mean, kType, element.mean);
    octet.store(at.square, kType, element.square);
    octet.store(at.param, kType, kRounds ? element.param : rule.moved(element.param, step));
  }
}

}  // namespace dw::cuda
