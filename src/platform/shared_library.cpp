#include "platform/shared_library.h"

#ifdef _WIN32
#include <windows.h>
#else
#include <dlfcn.h>
#endif

namespace dw::platform {

void* open_cuda_driver() {
#ifdef _WIN32
  DWORD earlier_mode = 0;  // A damaged driver would open a dialog.
  SetThreadErrorMode(SEM_FAILCRITICALERRORS | SEM_NOOPENFILEERRORBOX, &earlier_mode);
  // The copy that torch has loaded, or else the system's: never one from the current folder.
  void* const driver = LoadLibraryExW(L"nvcuda.dll", nullptr, LOAD_LIBRARY_SEARCH_SYSTEM32);
  SetThreadErrorMode(earlier_mode, nullptr);
  return driver;
#else
  return dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
#endif
}

void* find_function(void* library, const char* name) {
#ifdef _WIN32
  return reinterpret_cast<void*>(GetProcAddress(static_cast<HMODULE>(library), name));
#else
  return dlsym(library, name);
#endif
}

}  // namespace dw::platform
