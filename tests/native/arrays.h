// Typed arrays for tests. Their conversions share no code or method with the library's.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace test {

// Returns the nearest value of that type, ties to even.
double rounded(double value, uint8_t type);

// Returns the gap between that type's values around `value`: one unit in the last place (ULP).
double spacing(double value, uint8_t type);

// Returns the value of a float16 or bfloat16 code.
double decode(uint16_t code, uint8_t type);

// An array of float32, float16 or bfloat16. Under ASan it ends where its allocation ends, so that
// any overrun shows. `shift` values lie before it, which misalign it and must stay as they are.
class Array {
 public:
  Array(uint8_t type, size_t size, size_t shift = 0);

  [[nodiscard]] uint8_t type() const { return type_; }
  [[nodiscard]] size_t size() const { return size_; }
  [[nodiscard]] void* data() { return bytes_.data() + (shift_ * width()); }
  [[nodiscard]] double at(size_t index) const;
  void set(size_t index, double value);
  [[nodiscard]] bool neighbours_untouched() const;

  bool operator==(const Array& other) const = default;

 private:
  [[nodiscard]] size_t width() const;

  uint8_t type_;
  size_t size_;
  size_t shift_;
  std::vector<unsigned char> bytes_;
};

}  // namespace test
