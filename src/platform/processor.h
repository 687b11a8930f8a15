// Detects the processor's optional instructions.
#pragma once

namespace dw::platform {

// What both the processor and the operating system support. All false outside x86-64.
struct X86Features {
  bool avx2;    // with FMA and F16C
  bool avx512;  // F, CD, DQ, BW and VL
  bool avx512_bf16;
};

X86Features x86_features();

// The instructions that speed up CRC-32. They come independently of the sets above.
struct CrcFeatures {
  bool basic;  // PCLMULQDQ on x86-64, or CRC32 on Arm
  bool wide;   // VPCLMULQDQ, for whichever of AVX2 and AVX-512 is usable
};

CrcFeatures crc_features();

}  // namespace dw::platform
