// Each does the items from `first` up to `last`.
#pragma once

#include "cpu/kernels/product.h"
#include "math/fp_quantizer.h"
#include "math/quantizer.h"

namespace dw::cpu {

template <Isa kIsa>
void pack_groups(const Packing& job, int64_t first, int64_t last);

// `first` is a multiple of four.
template <Isa kIsa>
void unpack_values(const Unpacking& job, int64_t first, int64_t last);

// The items are the product's outputs. `first` is a multiple of four.
template <Isa kIsa>
void multiply_packed(const PackedProduct& job, const StagedRows& rows, int64_t first, int64_t last);

template <Isa kIsa>
void quantize_groups(const Quantizing& job, int64_t first, int64_t last);

template <Isa kIsa>
void dequantize_groups(const Dequantizing& job, int64_t first, int64_t last);

}  // namespace dw::cpu
