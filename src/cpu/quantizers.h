// The CPU back end for the quantizers.
#pragma once

#include "deepwheel.h"
#include "math/fp_quantizer.h"
#include "math/quantizer.h"

namespace dw::cpu {

void run(const Packing& job, const dw_executor& executor);
void run(const Unpacking& job, const dw_executor& executor);
void run(const Quantizing& job, const dw_executor& executor);
void run(const Dequantizing& job, const dw_executor& executor);

}  // namespace dw::cpu
