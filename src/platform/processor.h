#pragma once

namespace dw::platform {

// What both the processor and the operating system support. All false outside x86-64.
struct X86Features {
  bool avx2;    // with FMA and F16C
  bool avx512;  // F, CD, DQ, BW and VL
};

X86Features x86_features();

}  // namespace dw::platform
