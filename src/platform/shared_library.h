#pragma once

namespace dw::platform {

// NVIDIA's driver library, or null if there is none. It is never unloaded.
void* open_cuda_driver();

// Null if the library has no such function.
void* find_function(void* library, const char* name);

}  // namespace dw::platform
