// The interface of the CPU quantizer kernels. Each does the items from `first` up to `last`.
#pragma once

#include "cpu/isa.h"
#include "math/fp_quantizer.h"
#include "math/quantizer.h"

namespace dw::cpu {

// Quantizes groups to minifloats.
template <Isa kIsa>
void pack_groups(const Packing& job, int64_t first, int64_t last);

// Dequantizes minifloats. The items are output values, and `first` is a multiple of four.
template <Isa kIsa>
void unpack_values(const Unpacking& job, int64_t first, int64_t last);

// Quantizes groups to integers.
template <Isa kIsa>
void quantize_groups(const Quantizing& job, int64_t first, int64_t last);

// Dequantizes integers. The items are the output's groups.
template <Isa kIsa>
void dequantize_groups(const Dequantizing& job, int64_t first, int64_t last);

}  // namespace dw::cpu
