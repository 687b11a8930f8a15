// Computes CRC-32 by carry-less multiplication on x86-64, and with the CRC32 instructions on Arm.
#include "cpu/kernels/crc32.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "cpu/kernels/vector.h"

#ifdef __x86_64__
#include <immintrin.h>
#else
#include <arm_acle.h>
#endif

namespace dw::cpu {
namespace {

// Streaming stores need an aligned address, and are fastest when they fill whole cache lines.
constexpr int64_t kCacheLine = 64;

enum class Store : uint8_t { kNone, kCached, kStreaming };

#ifdef __x86_64__

// multiply_halves() adds the product of each 128-bit lane's low halves to that of its high halves.
// NOLINTBEGIN(portability-simd-intrinsics): xsimd has no carry-less multiplication.
#if defined(__AVX512BW__)
#define DW_CRC_TARGET __attribute__((target("pclmul,vpclmulqdq")))
using Vector = __m512i;
Vector in_each_lane(int64_t low, int64_t high) { return _mm512_set4_epi64(high, low, high, low); }
void stream(Vector* address, Vector value) { _mm512_stream_si512(address, value); }
DW_CRC_TARGET Vector multiply_halves(Vector a, Vector b) {
  return _mm512_clmulepi64_epi128(a, b, 0x00) ^ _mm512_clmulepi64_epi128(a, b, 0x11);
}
#elif defined(__AVX2__)
#define DW_CRC_TARGET __attribute__((target("pclmul,vpclmulqdq")))
using Vector = __m256i;
Vector in_each_lane(int64_t low, int64_t high) { return _mm256_set_epi64x(high, low, high, low); }
void stream(Vector* address, Vector value) { _mm256_stream_si256(address, value); }
DW_CRC_TARGET Vector multiply_halves(Vector a, Vector b) {
  return _mm256_clmulepi64_epi128(a, b, 0x00) ^ _mm256_clmulepi64_epi128(a, b, 0x11);
}
#else
#define DW_CRC_TARGET __attribute__((target("pclmul")))
using Vector = __m128i;
Vector in_each_lane(int64_t low, int64_t high) { return _mm_set_epi64x(high, low); }
void stream(Vector* address, Vector value) { _mm_stream_si128(address, value); }
DW_CRC_TARGET Vector multiply_halves(Vector a, Vector b) {
  return _mm_clmulepi64_si128(a, b, 0x00) ^ _mm_clmulepi64_si128(a, b, 0x11);
}
#endif
// NOLINTEND(portability-simd-intrinsics)

constexpr int64_t kWidth = sizeof(Vector);
constexpr int64_t kStep = 4 * kWidth;  // Four independent sums hide the multiplier's latency.

// Returns x^power as a reflected 64-bit factor. A reflected product comes out multiplied by x
// once more, so the factor leaves one x out.
consteval int64_t factor(int64_t power) {
  return static_cast<int64_t>(uint64_t{times_x_to(power - 1, 0x80000000)} << 32);
}

// Folding: returns what has the same remainder as `value`, but lies `kBytes` later in the input.
template <int64_t kBytes>
DW_CRC_TARGET Vector fold(Vector value) {
  return multiply_halves(value, in_each_lane(factor((8 * kBytes) + 64), factor(8 * kBytes)));
}

template <Store kStore>
Vector load_and_copy(const CrcCursor& cursor, int64_t at) {
  Vector value;
  std::memcpy(&value, cursor.source + at, kWidth);
  if constexpr (kStore == Store::kCached) std::memcpy(cursor.destination + at, &value, kWidth);
  if constexpr (kStore == Store::kStreaming) {
    stream(reinterpret_cast<Vector*>(cursor.destination + at), value);
  }
  return value;
}

// Returns the remainder after `count` bytes, which are one or more whole steps.
template <Store kStore>
DW_CRC_TARGET uint32_t run_steps(const CrcCursor cursor, int64_t count) {
  Vector first = load_and_copy<kStore>(cursor, 0) ^ Vector { cursor.remainder };
  Vector second = load_and_copy<kStore>(cursor, kWidth);
  Vector third = load_and_copy<kStore>(cursor, 2 * kWidth);
  Vector fourth = load_and_copy<kStore>(cursor, 3 * kWidth);
  for (int64_t at = kStep; at < count; at += kStep) {
    first = fold<kStep>(first) ^ load_and_copy<kStore>(cursor, at);
    second = fold<kStep>(second) ^ load_and_copy<kStore>(cursor, at + kWidth);
    third = fold<kStep>(third) ^ load_and_copy<kStore>(cursor, at + (2 * kWidth));
    fourth = fold<kStep>(fourth) ^ load_and_copy<kStore>(cursor, at + (3 * kWidth));
  }
  if constexpr (kStore == Store::kStreaming) _mm_sfence();  // Another thread may read them next.
  const Vector sum =
      fold<3 * kWidth>(first) ^ fold<2 * kWidth>(second) ^ fold<kWidth>(third) ^ fourth;
  CrcCursor folded{.source = reinterpret_cast<const uint8_t*>(&sum),
                   .destination = nullptr,
                   .bytes = kWidth,
                   .remainder = 0,
                   .is_streaming = false};
  return advance_by_table(folded, kWidth);
}

#else

constexpr int64_t kStep = 16;

// Returns the remainder after `count` bytes, which are one or more whole steps.
template <Store kStore>
__attribute__((target("+crc"))) uint32_t run_steps(const CrcCursor cursor, int64_t count) {
  uint32_t remainder = cursor.remainder;
  for (int64_t at = 0; at < count; at += kStep) {
    std::array<uint64_t, 2> words{};
    std::memcpy(words.data(), cursor.source + at, kStep);
    remainder = __crc32d(__crc32d(remainder, words[0]), words[1]);
    if constexpr (kStore == Store::kCached) {
      std::memcpy(cursor.destination + at, words.data(), kStep);
    } else if constexpr (kStore == Store::kStreaming) {
      __asm__ volatile("stnp %0, %1, [%2]"
                       :
                       : "r"(words[0]), "r"(words[1]), "r"(cursor.destination + at)
                       : "memory");
    }
  }
  return remainder;
}

#endif

}  // namespace

template <>
uint32_t crc_by_instructions<kThisIsa>(CrcCursor cursor) {
  const bool copies = cursor.destination != nullptr;
  const uintptr_t address = copies ? reinterpret_cast<uintptr_t>(cursor.destination)
                                   : reinterpret_cast<uintptr_t>(cursor.source);
  advance_by_table(cursor, std::min(cursor.bytes, static_cast<int64_t>(-address % kCacheLine)));
  if (const int64_t count = cursor.bytes / kStep * kStep; count > 0) {
    auto* run = run_steps<Store::kNone>;
    if (copies)
      run = cursor.is_streaming ? run_steps<Store::kStreaming> : run_steps<Store::kCached>;
    cursor.remainder = run(cursor, count);
    cursor.source += count;
    if (copies) cursor.destination += count;
    cursor.bytes -= count;
  }
  return advance_by_table(cursor, cursor.bytes);
}

}  // namespace dw::cpu
