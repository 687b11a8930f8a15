// The columns of a key or value that one thread of the attention kernel takes.
#pragma once

#include "cuda/kernels/device.h"

namespace dw::cuda {

constexpr int kPieceSize = 8;

// A piece that is moved 128 bits at a time.
template <Dtype kType>
struct AlignedPiece {
  static constexpr int kLoads = kPieceSize * bytes_of(kType) / 16;
  static constexpr int kInFlight = 4 / kLoads;
  Array<uint4, kLoads> words;

  DW_INLINE void load(Values from, int /*count*/) {
    DW_UNROLL
    for (int i = 0; i < kLoads; ++i) words[i] = fetch<Use::kAgain, uint4>(from.data, i);
  }

  DW_INLINE void store(Values to, int /*count*/) const {
    DW_UNROLL
    for (int i = 0; i < kLoads; ++i) __stcs(reinterpret_cast<uint4*>(to.data) + i, words[i]);
  }

  [[nodiscard]] DW_INLINE float at(int column) const {
    if constexpr (kType == Dtype::kFloat32) {
      return FourValues::unpack(words[column / 4], kType, column % 4);
    }
    return FourValues::unpack(column < 4 ? words[0] : uint4{words[0].z, words[0].w}, kType,
                              column % 4);
  }
};

// A piece of any type and alignment, which may have fewer columns.
struct AnyPiece {
  static constexpr int kInFlight = 1;
  Array<float, kPieceSize> values;

  DW_INLINE void load(Values from, int count) {
    DW_UNROLL
    for (int i = 0; i < kPieceSize; ++i) values[i] = i < count ? from.at(i) : 0;
  }

  DW_INLINE void store(Values to, int count) const {
    DW_UNROLL
    for (int i = 0; i < kPieceSize; ++i) {
      if (i < count) to.set(i, values[i]);
    }
  }

  [[nodiscard]] DW_INLINE float at(int column) const { return values[column]; }
};

}  // namespace dw::cuda
