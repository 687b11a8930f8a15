#pragma once

namespace dw::platform {

// Loads NVIDIA's driver library, or returns null if there is none. It is never unloaded.
void* open_cuda_driver();

// Returns the function's address, or null if the library lacks it.
void* find_function(void* library, const char* name);

}  // namespace dw::platform
