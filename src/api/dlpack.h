// The parts of the DLPack 1.x ABI that we read.
#pragma once

#include <cstdint>

namespace dw::dlpack {

constexpr std::int32_t kCpu = 1;
constexpr std::int32_t kCuda = 2;
constexpr std::uint8_t kFloat = 2;
constexpr std::uint8_t kBfloat = 4;

struct Tensor {
  void* data;
  std::int32_t device_type;
  std::int32_t device_id;
  std::int32_t dimensions;
  std::uint8_t type_code;
  std::uint8_t type_bits;
  std::uint16_t type_lanes;
  const std::int64_t* shape;
  const std::int64_t* strides;
  std::uint64_t byte_offset;
};

struct ExchangeApi {
  std::uint32_t major_version;
  std::uint32_t minor_version;
  const void* previous_api;
  const void* allocate;
  const void* share_from_python;
  const void* share_with_python;
  int (*view_from_python)(void* object, Tensor* view);  // optional; 0 is success
  const void* current_stream;
};

}  // namespace dw::dlpack
