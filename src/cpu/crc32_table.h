// CRC-32's arithmetic, and its portable form with lookup tables.
//
// A polynomial is stored reflected, as zlib stores it: the highest bit is the constant term.
#pragma once

#include <cstdint>

namespace dw::cpu {

// Returns value * x^power, modulo CRC-32's polynomial.
constexpr std::uint32_t times_x_to(std::int64_t power, std::uint32_t value) {
  constexpr std::uint32_t kPolynomial = 0xedb88320;
  for (; power > 0; --power) value = (value >> 1) ^ ((value & 1) * kPolynomial);
  return value;
}

// The input that is still to be read, and the remainder of what came before it.
struct CrcCursor {
  const std::uint8_t* source;
  std::uint8_t* destination;  // null if nothing is copied
  std::int64_t bytes;
  std::uint32_t remainder;  // the CRC with its bits inverted
  bool is_streaming;
};

// Consumes the next `count` bytes with ordinary stores. Returns the new remainder.
std::uint32_t advance_by_table(CrcCursor& cursor, std::int64_t count);

}  // namespace dw::cpu
