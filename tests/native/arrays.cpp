// Typed test arrays, with reference float16 and bfloat16 conversions in double precision.
#include "arrays.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "deepwheel.h"

namespace test {
namespace {

constexpr unsigned char kFiller = 0xa5;

#ifdef __SANITIZE_ADDRESS__
constexpr size_t kGuardBytes = 0;
#else
constexpr size_t kGuardBytes = 256;  // With no ASan, stray writes show here.
#endif

struct Layout {
  int mantissa_bits;
  int bias;
};

Layout layout(uint8_t type) {
  if (type == DW_FLOAT32) return {.mantissa_bits = 23, .bias = 127};
  return type == DW_FLOAT16 ? Layout{.mantissa_bits = 10, .bias = 15}
                            : Layout{.mantissa_bits = 7, .bias = 127};
}

int exponent(double value, uint8_t type) {
  const int lowest = 1 - layout(type).bias;
  return value == 0 ? lowest : std::max(std::ilogb(value), lowest);
}

// Returns the 16-bit code of `value`, which the type must represent exactly.
uint16_t encode(double value, uint8_t type) {
  const auto [mantissa_bits, bias] = layout(type);
  const int infinity = ((2 * bias) + 1) << mantissa_bits;
  int code = std::isnan(value) ? infinity + 1 : infinity;
  if (std::isfinite(value)) {
    code = ((exponent(value, type) + bias - 1) << mantissa_bits) +
           static_cast<int>(std::abs(value) / spacing(value, type));
  }
  return static_cast<uint16_t>(code + (std::signbit(value) ? 0x8000 : 0));
}

}  // namespace

double spacing(double value, uint8_t type) {
  return std::ldexp(1.0, exponent(value, type) - layout(type).mantissa_bits);
}

double rounded(double value, uint8_t type) {
  if (!std::isfinite(value)) return value;
  const double nearest = std::nearbyint(value / spacing(value, type)) * spacing(value, type);
  const bool overflows = std::abs(nearest) >= std::ldexp(1.0, layout(type).bias + 1);
  return overflows ? std::copysign(HUGE_VAL, value) : nearest;
}

double decode(uint16_t code, uint8_t type) {
  const auto [mantissa_bits, bias] = layout(type);
  const int field = (code & 0x7fff) >> mantissa_bits;
  const int fraction = code & ((1 << mantissa_bits) - 1);
  const int units = field == 0 ? fraction : fraction + (1 << mantissa_bits);
  double magnitude = std::ldexp(units, std::max(field, 1) - bias - mantissa_bits);
  if (field == (2 * bias) + 1) magnitude = fraction == 0 ? HUGE_VAL : std::nan("");
  return code >= 0x8000 ? -magnitude : magnitude;
}

Array::Array(uint8_t type, size_t size, size_t shift)
    : type_(type),
      size_(size),
      shift_(shift),
      bytes_(((shift + size) * width()) + kGuardBytes, kFiller) {
  std::fill_n(static_cast<unsigned char*>(data()), size * width(), 0);
}

size_t Array::width() const { return type_ == DW_FLOAT32 ? 4 : 2; }

double Array::at(size_t index) const {
  float single = 0;
  uint16_t code = 0;
  void* value = type_ == DW_FLOAT32 ? static_cast<void*>(&single) : &code;
  std::memcpy(value, &bytes_[(shift_ + index) * width()], width());
  return type_ == DW_FLOAT32 ? single : decode(code, type_);
}

void Array::set(size_t index, double value) {
  unsigned char* place = &bytes_[(shift_ + index) * width()];
  if (type_ == DW_FLOAT32) {
    const auto single = static_cast<float>(value);
    std::memcpy(place, &single, sizeof single);
  } else {
    const uint16_t code = encode(rounded(value, type_), type_);
    std::memcpy(place, &code, sizeof code);
  }
}

bool Array::neighbours_untouched() const {
  const auto is_filler = [](unsigned char byte) { return byte == kFiller; };
  const auto before = static_cast<std::ptrdiff_t>(shift_ * width());
  return std::all_of(bytes_.begin(), bytes_.begin() + before, is_filler) &&
         std::all_of(bytes_.end() - kGuardBytes, bytes_.end(), is_filler);
}

}  // namespace test
