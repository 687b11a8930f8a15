// Adam's step with moments in 8 bits. A warp takes one MomentBlock, and agrees on its new scales.
#pragma once

#include "cuda/kernels/optimizer.h"
#include "math/adam.h"

namespace dw::cuda {

// Updates the MomentBlock whose first value is at `start`. Every lane of a warp must call it.
template <class Width>
DW_INLINE void update_block(const Adam& rule, const Operands& at, int start) {
  constexpr int kRounds = kValuesInBlock / (kWarpSize * Width::kCount);
  const auto offset_of = [](int round) {
    return ((round * kWarpSize) + this_lane()) * Width::kCount;
  };
  MomentBlock& block = at.block_at(start);
  const float old_mean_scale = block.mean_scale;
  const float old_square_scale = block.square_scale;

  Array<Elements<Width>, kRounds> values{};
  uint32_t largest_mean = 0;
  uint32_t largest_square = 0;
  DW_UNROLL
  for (int round = 0; round < kRounds; ++round) {
    const int offset = offset_of(round);
    if (start + offset >= at.size) continue;
    const auto params = Width::load(at.param, at.param_type, start + offset);
    const auto grads = Width::load(at.grad, at.grad_type, start + offset);
    DW_UNROLL
    for (int lane = 0; lane < Width::kCount; ++lane) {
      const uint32_t mean = block.means[offset + lane];
      const uint32_t square = block.squares[offset + lane];
      Element<float>& element = values[round].lanes[lane];
      element = {.param = Width::unpack(params, at.param_type, lane),
                 .grad = Width::unpack(grads, at.grad_type, lane),
                 .mean = MeanCode::decode<float>(mean, old_mean_scale),
                 .square = SquareCode::decode<float>(square, old_square_scale)};
      const auto step = rule.advance(element);
      element.param = rule.moved(element.param, step);
      largest_mean = greater(largest_mean, magnitude_bits(element.mean));
      largest_square = greater(largest_square, magnitude_bits(element.square));
    }
  }

  const auto larger = [](uint32_t a, uint32_t b) { return greater(a, b); };
  const float mean_scale = MeanCode::scale_for(warp_reduce(largest_mean, larger));
  const float square_scale = SquareCode::scale_for(warp_reduce(largest_square, larger));
  if (this_lane() == 0) {
    block.mean_scale = mean_scale;
    block.square_scale = square_scale;
  }
  DW_UNROLL
  for (int round = 0; round < kRounds; ++round) {
    const int offset = offset_of(round);
    if (start + offset >= at.size) continue;
    DW_UNROLL
    for (int lane = 0; lane < Width::kCount; ++lane) {
      Element<float>& element = values[round].lanes[lane];
      constexpr uint32_t kHashed = Fractions<uint32_t>::kHashed;
      const auto place = static_cast<uint32_t>(offset + lane);
      const auto fractions =
          at.fractions_at(static_cast<uint32_t>(start) + (place % kHashed)).of_run(place / kHashed);
      block.means[offset + lane] = static_cast<uint8_t>(
          MeanCode::encode(element.mean, inverse_of(mean_scale), fractions.mean_code()));
      block.squares[offset + lane] = static_cast<uint8_t>(
          SquareCode::encode(element.square, inverse_of(square_scale), fractions.square_code()));
      if (at.is_stochastic) element.param = truncate_to_bfloat16(element.param, fractions.param());
    }
    const auto param_of = [&](int lane) { return values[round].lanes[lane].param; };
    Width::store(at.param, at.param_type, start + offset, param_of);
    store_copy(at, start + offset, values[round]);
  }
}

// Applies Adam to a chunk whose moments are in blocks.
DW_INLINE void update_blocks(const Adam rule, const Operands& at) {
  constexpr int kStep = kValuesInBlock;
  const bool is_aligned = FourValues::fits(at.param, at.param_type) &&
                          FourValues::fits(at.grad, at.grad_type) &&
                          FourValues::fits(at.copy, at.copy_type) && at.size % 4 == 0;
  DW_ROLLED
  for (int start = this_thread() / kWarpSize * kStep; start < at.size; start += kWarps * kStep) {
    if (is_aligned) {
      update_block<FourValues>(rule, at, start);
    } else {
      update_block<OneValue>(rule, at, start);
    }
  }
}

}  // namespace dw::cuda
