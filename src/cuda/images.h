// The device code in the library. The build writes the file that defines images().
#pragma once

#include <span>

namespace dw::cuda {

// One .cu file, compiled for one architecture.
struct Module {
  const void* code;
  std::span<const char* const> kernels;
};

struct Image {
  const char* name;  // sm_80 for a cubin, compute_120 for PTX
  int capability;    // 80 for 8.0
  bool is_ptx;
  std::span<const Module> modules;
};

// Returns the library's images, best first: cubins before PTX, and newer before older.
std::span<const Image> images();

// Returns the images' names, with spaces between them.
const char* image_names();

}  // namespace dw::cuda
