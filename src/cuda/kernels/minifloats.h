// Loads and stores of packed minifloats on a GPU, a quad (four codes) at a time.
#pragma once

#include "cuda/kernels/device.h"
#include "cuda/kernels/quantizer_shapes.h"
#include "math/fp_quantizer.h"

namespace dw::cuda {

using Quad = Array<float, kQuad>;

// Loads four packed codes. A quad of 8-bit codes is aligned to 4 bytes, and others only to 2 or 1.
DW_INLINE uint64_t load_quad(const char* from, int32_t bits) {
  const auto byte = [&](int index) { return uint64_t{fetch<Use::kAgain, uint8_t>(from, index)}; };
  const auto half = [&](int index) { return uint64_t{fetch<Use::kAgain, uint16_t>(from, index)}; };
  if (bits == 8) return fetch<Use::kAgain, uint32_t>(from, 0);
  if (bits == 4) return half(0);
  if (bits == 6) return byte(0) | (byte(1) << 8) | (byte(2) << 16);
  return half(0) | (half(1) << 16) | (half(2) << 32);
}

// Stores the low bits of `packed` as `count` values of type T.
template <class T>
DW_INLINE void store_pieces(char* to, uint64_t packed, int count) {
  DW_UNROLL
  for (int i = 0; i < count; ++i) {
    __stcs(reinterpret_cast<T*>(to) + i, static_cast<T>(packed >> (8 * int{sizeof(T)} * i)));
  }
}

DW_INLINE void store_quad(char* to, uint64_t packed, int32_t bits) {
  if (bits == 8) {
    store_pieces<uint32_t>(to, packed, 1);
  } else if (bits == 4) {
    store_pieces<uint16_t>(to, packed, 1);
  } else if (bits == 6) {
    store_pieces<uint8_t>(to, packed, 3);
  } else {
    store_pieces<uint16_t>(to, packed, 3);
  }
}

// Loads a group's scale. After 6-bit codes, a scale is aligned only to 2 bytes.
DW_INLINE float load_scale(const Packed& packed, int64_t group) {
  const char* const from = packed.scale_at(group);
  const auto half = [&](int index) { return uint32_t{fetch<Use::kAgain, uint16_t>(from, index)}; };
  return Lanes<float>::from_bits(packed.format.bits() == 6 ? half(0) | (half(1) << 16)
                                                           : fetch<Use::kAgain, uint32_t>(from, 0));
}

// Four codes and their scale, not yet decoded. Loading and decoding are separate, so that a thread
// can start all its loads before it waits.
struct LoadedQuad {
  uint64_t codes;
  float scale;

  DW_INLINE static LoadedQuad from(const Packed& packed, Place place) {
    return {load_quad(packed.codes_at(place), packed.format.bits()),
            load_scale(packed, place.group)};
  }

  [[nodiscard]] DW_INLINE float factor(const Minifloat& format) const {
    return format.is_e4m3() ? scale * format.e4m3_gain() : scale;
  }

  // Decodes the four values. The caller must multiply them by factor().
  [[nodiscard]] DW_INLINE Quad values(const Minifloat& format) const {
    Quad quad{};
    const uint64_t apart = unpack_quad(codes, format.bits());
    DW_UNROLL
    for (int i = 0; i < kQuad; ++i) {
      if (format.is_e4m3()) {
        const uint32_t pair = (static_cast<uint32_t>(codes) >> (8 * (i % 2))) & 0x00ff00ffU;
        const uint32_t halves = format.e4m3_as_float16(pair + (pair & 0x00800080U));
        quad[i] = widen((halves >> (16 * (i / 2))) & 0xffffU, Dtype::kFloat16);
      } else {
        quad[i] = format.decode<float>(static_cast<uint32_t>(apart >> (16 * i)));
      }
    }
    return quad;
  }
};

// Calls use(step, quad) for `count` quads, which lie `stride` values apart.
template <class Use>
DW_INLINE void for_each_quad(const Packed& packed, int64_t first, int64_t stride, int count,
                             const Use& use) {
  const Place jump = packed.place_of(stride);
  Place place = packed.place_of(first);
  for (int step = 0; step < count; step += kInFlight) {
    Array<LoadedQuad, kInFlight> loaded{};
    DW_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      if (step + i < count) loaded[i] = LoadedQuad::from(packed, place);
      place = packed.after(place, jump);
    }
    DW_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      if (step + i < count) use(step + i, loaded[i]);
    }
  }
}

// Calls run(packed, type). For E4M3 with a 16-bit type, the format and the type are compile-time
// constants, so that loops do not branch on them.
template <class Run>
DW_INLINE void with_constants(Packed packed, Dtype type, const Run& run) {
  if (!packed.format.is_e4m3() || type == Dtype::kFloat32) return run(packed, type);
  packed.format = {.exponent_bits = 4, .mantissa_bits = 3, .has_zero = packed.format.has_zero};
  if (type == Dtype::kBfloat16) return run(packed, Dtype::kBfloat16);
  run(packed, Dtype::kFloat16);
}

}  // namespace dw::cuda
