// Detects the processor's optional instructions.
#pragma once

namespace dw::platform {

// What both the processor and the operating system support.
struct Features {
  bool avx2;    // with FMA and F16C
  bool avx512;  // F, CD, DQ, BW and VL
  bool avx512_bf16;
  bool avx512_vbmi;
  bool avx512_vnni;
  bool narrow_dots;  // AVX-VNNI on x86-64, or dotprod on Arm
  bool crc;          // PCLMULQDQ on x86-64, or CRC32 on Arm
  bool wide_crc;     // VPCLMULQDQ, for whichever of AVX2 and AVX-512 is usable
};

Features features();

}  // namespace dw::platform
