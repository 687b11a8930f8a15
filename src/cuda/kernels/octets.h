// 128-bit loads and stores of a thread's share of an array, in any floating-point type.
#pragma once

#include "cuda/kernels/octet_shape.h"
#include "cuda/kernels/vector.h"

namespace dw::cuda {

// Rounds two floats to the 16-bit codes of one word. From sm_80 on, that is one instruction.
DW_INLINE uint32_t narrow_two(float low, float high, Dtype type) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  uint32_t codes;
  if (type == Dtype::kBfloat16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(codes) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(codes) : "f"(high), "f"(low));
  }
  return codes;
#else
  return narrow(low, type) | (narrow(high, type) << 16);
#endif
}

// The columns of one thread: kOctets octets, `step` columns apart. Those from `end` on are absent,
// and load as zeros.
template <int kOctets>
struct Octets {
  static constexpr int kCount = kOctets * kOctet;
  using Floats = Vector<float, kCount>;

  int first;
  int step;
  int end;

  [[nodiscard]] DW_INLINE int start_of(int octet) const { return first + (octet * step); }
  [[nodiscard]] DW_INLINE bool has(int octet) const { return start_of(octet) < end; }

  [[nodiscard]] DW_INLINE Vector<uint32_t, kCount> columns() const {
    return Vector<uint32_t, kCount>::of(
        [&](int i) { return static_cast<uint32_t>(start_of(i / kOctet) + (i % kOctet)); });
  }

  // The type is tested outside the loads, so that they are all in flight together.
  [[nodiscard]] DW_INLINE Floats load(const char* array, Dtype type) const {
    if (type == Dtype::kFloat32) {
      const auto words = load_words<4>(array);
      return Floats::of([&](int i) { return Lanes<float>::from_bits(words[i]); });
    }
    const auto words = load_words<2>(array);
    const auto widened = [&](Dtype known) {
      return Floats::of(
          [&](int i) { return widen((words[i / 2] >> (16 * (i % 2))) & 0xffffU, known); });
    };
    return type == Dtype::kBfloat16 ? widened(Dtype::kBfloat16) : widened(Dtype::kFloat16);
  }

  DW_INLINE void store(char* array, Dtype type, const Floats& values) const {
    const auto narrowed = [&](Dtype known) {
      return Words<2>::of(
          [&](int i) { return narrow_two(values[2 * i], values[(2 * i) + 1], known); });
    };
    if (type == Dtype::kFloat32) {
      store_words<4>(array, Lanes<Floats>::bits(values));
    } else {
      store_words<2>(
          array, type == Dtype::kBfloat16 ? narrowed(Dtype::kBfloat16) : narrowed(Dtype::kFloat16));
    }
  }

 private:
  // Here and below, kBytes is the size of one value.
  template <int kBytes>
  using Words = Vector<uint32_t, kCount * kBytes / 4>;

  template <int kBytes>
  static constexpr int kAccesses = kOctet * kBytes / kAccessBytes;  // for each octet

  template <int kBytes>
  [[nodiscard]] DW_INLINE Words<kBytes> load_words(const char* array) const {
    Words<kBytes> words(0);
    DW_UNROLL
    for (int i = 0; i < kOctets * kAccesses<kBytes>; ++i) {
      const int octet = i / kAccesses<kBytes>;
      const int word = 4 * i;
      const char* const start = array + (int64_t{start_of(octet)} * kBytes);
      const uint4 four =
          has(octet) ? fetch<Use::kAgain, uint4>(start, i % kAccesses<kBytes>) : uint4{};
      words.lanes[word] = four.x;
      words.lanes[word + 1] = four.y;
      words.lanes[word + 2] = four.z;
      words.lanes[word + 3] = four.w;
    }
    return words;
  }

  template <int kBytes>
  // NOLINTNEXTLINE(readability-non-const-parameter): it is written as uint4.
  DW_INLINE void store_words(char* array, const Words<kBytes>& words) const {
    DW_UNROLL
    for (int i = 0; i < kOctets * kAccesses<kBytes>; ++i) {
      const int octet = i / kAccesses<kBytes>;
      if (!has(octet)) continue;
      const int word = 4 * i;
      const uint4 four{words[word], words[word + 1], words[word + 2], words[word + 3]};
      uint4* const address = reinterpret_cast<uint4*>(array + (int64_t{start_of(octet)} * kBytes)) +
                             (i % kAccesses<kBytes>);
      __stwb(address, four);
    }
  }
};

// Returns the one octet that starts at `column`.
DW_INLINE Octets<1> octet_at(int column) { return {.first = column, .step = 0, .end = column + 1}; }

}  // namespace dw::cuda
