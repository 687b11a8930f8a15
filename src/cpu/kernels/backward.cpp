#include <utility>

#include "cpu/kernels/formats.h"
#include "cpu/kernels/rowwise.h"

namespace dw::cpu {
namespace {

// The columns of one vector: all of them, or the `count` that a row ends with.
template <class Format, bool kIsWhole>
struct Columns {
  int64_t index;
  int64_t count;

  [[nodiscard]] DW_INLINE Bits columns() const { return columns_of(index, 0); }

  template <class As = Format>
  [[nodiscard]] DW_INLINE Floats load(const char* array, int64_t start) const {
    const char* from = array + ((start + index) * As::bytes());
    // A row's passes each start on another array, which the processor does not foresee.
    prefetch<kIntoL2>(from, 4096);
    if constexpr (kIsWhole) return As::load_vector(from);
    std::array<char, sizeof(Floats)> padded{};
    std::memcpy(padded.data(), from, static_cast<size_t>(count * As::bytes()));
    return As::load_vector(padded.data());
  }

  template <class As = Format>
  DW_INLINE void store(char* array, int64_t start, Floats values) const {
    char* to = array + ((start + index) * As::bytes());
    if constexpr (kIsWhole) {
      As::store_vector(to, values);
    } else {
      std::array<char, sizeof(Floats)> padded{};
      As::store_vector(padded.data(), values);
      std::memcpy(to, padded.data(), static_cast<size_t>(count * As::bytes()));
    }
  }

  DW_INLINE void add(char* sums, int64_t start, Floats values, bool is_first) const {
    store<Float32>(sums, start, is_first ? values : values + load<Float32>(sums, start));
  }
};

template <class Format>
struct OneThread {
  int64_t width;

  template <class Visit>
  DW_INLINE void each(const Visit& visit) const {
    int64_t index = 0;
    for (; index + kLanes <= width; index += kLanes) visit(Columns<Format, true>{index, kLanes});
    if (index < width) visit(Columns<Format, false>{index, width - index});
  }

  template <class Value>
  [[nodiscard]] DW_INLINE float sum(const Value& value) const {
    // Two sums take turns, so that an addition need not wait for the one before.
    Floats total(0.0F);
    Floats other(0.0F);
    each([&](auto at) {
      Floats values = value(at);
      if (at.count < kLanes) {
        using L = Lanes<Floats>;
        const Bits count(static_cast<uint32_t>(at.count));
        values = L::from_bits(L::below(columns_of(0, 0), count, L::bits(values), Bits(0U)));
      }
      other = std::exchange(total, other + values);
    });
    return xsimd::reduce_add(total + other);
  }
};

template <class Format>
DW_FLATTEN void run_task(const Backward call, int64_t task) {  // A copy, which no store can alias.
  run_backward_task(call, OneThread<Format>{call.width}, task);
}

}  // namespace

template <>
void backward_task<kThisIsa>(const Backward& call, int64_t task) {
  with_format<false>(call.type, [&](auto format) { run_task<decltype(format)>(call, task); });
}

}  // namespace dw::cpu
