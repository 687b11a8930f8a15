// The CPU kernels for Adam's moments in 8 bits: a step, and the conversions to and from float32.
#include <array>
#include <type_traits>

#include "cpu/kernels/optimizer.h"
#include "cpu/kernels/parameters.h"

namespace dw::cpu {
namespace {

// A MomentBlock is worked on in parts of kBlockSize values.
constexpr size_t kParts = kValuesInBlock / kBlockSize;
constexpr size_t kHashedParts = Fractions<Bits>::kHashed / kBlockSize;

using Codes8 = std::array<Bits, kBlockVectors>;

// Loads and stores a part's codes in the order of the values.
struct InOrder {
  DW_INLINE static Codes8 load(const uint8_t* from) {
    using Unsigned = uint8_t __attribute__((vector_size(kLanes)));
    return per_vector([&](size_t i) DW_INLINED {
      const auto bytes = read<Unsigned>(reinterpret_cast<const char*>(from) + (i * kLanes));
      return __builtin_bit_cast(Bits, __builtin_convertvector(bytes, WideCodes));
    });
  }
  DW_INLINE static void store(uint8_t* to, const Codes8& codes) {
    write(reinterpret_cast<char*>(to), low_bytes(codes));
  }
};

// The same in the order of InterleavedBfloat16: even values in one vector, odd ones in the next.
struct Interleaved {
  DW_INLINE static Codes8 load(const uint8_t* from) {
    return per_vector([&](size_t i) DW_INLINED {
      const Bits pairs =
          extend(read<Codes>(reinterpret_cast<const char*>(from) + (i / 2 * sizeof(Codes))));
      return i % 2 == 0 ? pairs & Bits(0xffU) : pairs >> 8;
    });
  }
  DW_INLINE static void store(uint8_t* to, const Codes8& codes) {
    for (size_t i = 0; i < kBlockVectors; i += 2) {
      write(reinterpret_cast<char*>(to) + (i / 2 * sizeof(Codes)),
            truncate(codes[i] | (codes[i + 1] << 8)));
    }
  }
};

// One moment of a MomentBlock in float32, on its way back into codes.
template <class Code, class Order>
class Moment {  // NOLINT(*-member-init): each part is set before it is read.
 public:
  DW_INLINE static Block decode(const uint8_t* codes, float scale, size_t part) {
    const Codes8 loaded = Order::load(codes + (part * kBlockSize));
    return per_vector([&](size_t i) { return Code::template decode<Floats>(loaded[i], scale); });
  }

  DW_INLINE void set(size_t part, const Block& values) {
    parts_[part] = values;
    for (const Floats& each : values)
      largest_ = Lanes<Floats>::most(largest_, magnitude_bits(each));
  }

  [[nodiscard]] DW_INLINE const Block& operator[](size_t part) const { return parts_[part]; }
  [[nodiscard]] DW_INLINE float scale() const {
    const auto largest = xsimd::reduce_max(Lanes<Floats>::as_signed(largest_));
    return Code::scale_for(static_cast<uint32_t>(largest));
  }

  DW_INLINE void encode(uint8_t* codes, float inverse, size_t part, const auto& fraction) const {
    Order::store(codes + (part * kBlockSize), per_vector([&](size_t i) DW_INLINED {
                   return Code::encode(parts_[part][i], inverse, fraction(i));
                 }));
  }

 private:
  std::array<Block, kParts> parts_;
  Bits largest_{0U};
};

// Calls body(part, index, extent) for each part of the MomentBlock at `start` that holds values.
template <class Body>
DW_INLINE void for_each_part(int64_t start, int64_t size, const Body& body) {
  if (size - start >= kValuesInBlock) {
    for (size_t part = 0; part < kParts; ++part) {
      body(part, start + (static_cast<int64_t>(part) * kBlockSize), Whole{});
    }
    return;
  }
  for_each_block(size - start, [&](int64_t offset, auto extent) {
    body(static_cast<size_t>(offset / kBlockSize), start + offset, extent);
  });
}

// A block's scales are known only when all its moments are, so the first loop advances those, and
// the second encodes them and moves the parameters.
template <class Param, class Grad>
DW_INLINE void update_blocks(const Adam rule, const Operands at, Param param, Grad grad) {
  using Order = std::conditional_t<std::is_same_v<Param, TruncatedBfloat16>, Interleaved, InOrder>;
  for (int64_t start = 0; start < at.size; start += kValuesInBlock) {
    MomentBlock& block = at.block_at(start);
    Moment<MeanCode, Order> means;
    Moment<SquareCode, Order> squares;
    std::array<Block, kParts> denominators;  // NOLINT(*-member-init): as in Moment
    for (int64_t line = 0; line < int64_t{sizeof(MomentBlock)}; line += 64) {
      prefetch<kIntoL2>(reinterpret_cast<const char*>(&block), 2048 + line);
    }

    for_each_part(start, at.size, [&](size_t part, int64_t index, auto extent) DW_INLINED {
      prefetch_ahead<2048>(param, at.param, index);
      prefetch_ahead<2048>(grad, at.grad, index);
      const Block params = extent.load(param, at.param, index);
      const Block grads = extent.load(grad, at.grad, index);
      Block mean = means.decode(block.means, block.mean_scale, part);
      Block square = squares.decode(block.squares, block.square_scale, part);
      denominators[part] = per_vector([&](size_t i) DW_INLINED {
        Element<Floats> element{
            .param = params[i], .grad = grads[i], .mean = mean[i], .square = square[i]};
        const Quotient<Floats> step = rule.advance(element);
        mean[i] = element.mean;
        square[i] = element.square;
        return step.denominator;
      });
      means.set(part, mean);
      squares.set(part, square);
    });

    const float mean_inverse = inverse_of(block.mean_scale = means.scale());
    const float square_inverse = inverse_of(block.square_scale = squares.scale());
    std::array<Noise, kHashedParts> hashed;  // NOLINT(*-member-init): likewise
    for (size_t part = 0; part < kHashedParts; ++part) {
      hashed[part] = noise_at<Param>(at, start + (static_cast<int64_t>(part) * kBlockSize));
    }
    for_each_part(start, at.size, [&](size_t part, int64_t index, auto extent) DW_INLINED {
      const auto run = static_cast<uint32_t>(part / kHashedParts);
      const Noise noise =
          per_vector([&](size_t i) { return hashed[part % kHashedParts][i].of_run(run); });
      const Block params = extent.load(param, at.param, index);
      const Block moved = per_vector([&](size_t i) DW_INLINED {
        return rule.moved(params[i], Quotient<Floats>{.numerator = means[part][i],
                                                      .denominator = denominators[part][i]});
      });
      const auto fraction = [&](size_t i) { return noise[i].param(); };
      store_params(at, param, index, extent,
                   at.is_stochastic ? at_random(param, moved, fraction) : moved);
      means.encode(block.means, mean_inverse, part, [&](size_t i) { return noise[i].mean_code(); });
      squares.encode(block.squares, square_inverse, part,
                     [&](size_t i) { return noise[i].square_code(); });
    });
  }
}

}  // namespace

template <Isa kIsa>
DW_FLATTEN void update_blocks_chunk(const Adam& rule, const Operands& operands) {
  const auto is = [&](Dtype param, Dtype grad) {
    return operands.param_type == param && operands.grad_type == grad;
  };
  using enum Dtype;
  if (is(kBfloat16, kBfloat16) && operands.is_stochastic) {
    update_blocks(rule, operands, TruncatedBfloat16{}, TruncatedBfloat16{});
  } else if (operands.param_type == kFloat32) {
    update_blocks(rule, operands, Float32{}, AnyFormat{operands.grad_type});
  } else {
    update_blocks(rule, operands, AnyFormat{operands.param_type}, AnyFormat{operands.grad_type});
  }
  finish_copy(operands);
}

template <Isa kIsa>
DW_FLATTEN void pack_block(const Moments& moments, int64_t start) {
  MomentBlock block{};
  Moment<MeanCode, InOrder> means;
  Moment<SquareCode, InOrder> squares;
  for_each_part(start, moments.size, [&](size_t part, int64_t index, auto extent) DW_INLINED {
    means.set(part, extent.load(Float32{}, moments.mean, index));
    squares.set(part, extent.load(Float32{}, moments.square, index));
  });
  block.mean_scale = means.scale();
  block.square_scale = squares.scale();
  for_each_part(start, moments.size, [&](size_t part, int64_t index, auto /*extent*/) DW_INLINED {
    const Noise noise = per_vector([&](size_t i) DW_INLINED {
      constexpr uint32_t kHalves = 0x80080000U;
      const Bits random = moments.rounding.offset(moments.rounding.seed, columns_of(index, i));
      return Fractions<Bits>{moments.rounding.is_stochastic ? random : Bits(kHalves)};
    });
    means.encode(block.means, inverse_of(block.mean_scale), part,
                 [&](size_t i) { return noise[i].mean_code(); });
    squares.encode(block.squares, inverse_of(block.square_scale), part,
                   [&](size_t i) { return noise[i].square_code(); });
  });
  moments.blocks[start / kValuesInBlock] = block;
}

template <Isa kIsa>
DW_FLATTEN void unpack_block(const Moments& moments, int64_t start) {
  const MomentBlock& block = moments.blocks[start / kValuesInBlock];
  for_each_part(start, moments.size, [&](size_t part, int64_t index, auto extent) DW_INLINED {
    extent.store(Float32{}, moments.mean, index,
                 Moment<MeanCode, InOrder>::decode(block.means, block.mean_scale, part));
    extent.store(Float32{}, moments.square, index,
                 Moment<SquareCode, InOrder>::decode(block.squares, block.square_scale, part));
  });
}

template void update_blocks_chunk<kThisIsa>(const Adam&, const Operands&);
template void pack_block<kThisIsa>(const Moments&, int64_t);
template void unpack_block<kThisIsa>(const Moments&, int64_t);

}  // namespace dw::cpu
