#include "cpu/crc32_table.h"

#include <array>
#include <cstring>

namespace dw::cpu {
namespace {

// Slicing by eight: kTables[n][b] is the remainder of the byte b followed by n zero bytes.
constexpr auto kTables = [] {
  std::array<std::array<uint32_t, 256>, 8> tables{};
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t remainder = byte;
    for (auto& table : tables) table[byte] = remainder = times_x_to(8, remainder);
  }
  return tables;
}();

}  // namespace

uint32_t advance_by_table(CrcCursor& cursor, int64_t count) {
  if (cursor.destination != nullptr && count > 0) {
    std::memcpy(cursor.destination, cursor.source, static_cast<size_t>(count));
    cursor.destination += count;
  }
  cursor.bytes -= count;
  const uint8_t* next = cursor.source;
  uint32_t remainder = cursor.remainder;
  for (; count >= 8; count -= 8, next += 8) {
    uint64_t word = 0;
    std::memcpy(&word, next, sizeof word);  // Every target is little-endian.
    word ^= remainder;
    remainder = 0;
    for (size_t at = 0; at < 8; ++at) remainder ^= kTables[7 - at][(word >> (8 * at)) & 0xff];
  }
  for (; count > 0; --count, ++next) {
    remainder = (remainder >> 8) ^ kTables[0][(remainder ^ *next) & 0xff];
  }
  cursor.source = next;
  cursor.remainder = remainder;
  return remainder;
}

}  // namespace dw::cpu
