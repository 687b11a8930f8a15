// Hashes memory as fast as it can be read. Every step is one to one, so a single change shows.
#include "cpu/kernels/fingerprint.h"

#include <array>

#include "cpu/kernels/formats.h"

namespace dw::cpu {
namespace {

// Reads words of four bytes, with sizes and indexes in bytes.
struct Words {
  DW_INLINE static constexpr int64_t bytes() { return 1; }
  DW_INLINE static Block load(const char* from) { return Float32::load(from); }
};

}  // namespace

template <Isa kIsa>
DW_FLATTEN uint64_t fingerprint_chunk(const char* data, int64_t bytes, uint64_t seed) {
  constexpr int64_t kBlockBytes = sizeof(Block);
  auto lanes = filled<kBlockVectors>(Bits(0U));
  const auto absorb = [&](const Block& words) {
    lanes = per_vector([&](size_t i) {
      const Bits mixed = (lanes[i] ^ Lanes<Floats>::bits(words[i])) * Bits(0x9e3779b1U);
      return mixed ^ (mixed >> 15);
    });
  };
  int64_t done = 0;
  for (; done + kBlockBytes <= bytes; done += kBlockBytes) {
    prefetch_ahead<4096>(Float32{}, data + done, 0);
    absorb(Words::load(data + done));
  }
  absorb(Partial{bytes - done}.load(Words{}, data, done));

  uint64_t hash = seed;
  for (const uint64_t pair : __builtin_bit_cast(std::array<uint64_t, kBlockBytes / 8>, lanes)) {
    hash = (hash ^ pair) * 0x9e3779b97f4a7c15U;
    hash ^= hash >> 32;
  }
  return hash;
}

template uint64_t fingerprint_chunk<kThisIsa>(const char*, int64_t, uint64_t);

}  // namespace dw::cpu
