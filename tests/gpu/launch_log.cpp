// A layer over the emulator that prints each kernel launch, with the pytest case that made it.
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <map>
#include <string>

#define EXPORTED extern "C" __attribute__((visibility("default")))

namespace {

std::map<void*, std::string> names;

template <class Function>
Function* emulators(Function* /*ours*/, const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

}  // namespace

EXPORTED int cuModuleGetFunction(void** function, void* module, const char* name) {
  const int result = emulators(cuModuleGetFunction, __func__)(function, module, name);
  names[*function] = name;
  return result;
}

EXPORTED int cuLaunchKernel(void* function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                            unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared,
                            void* stream, void** parameters, void** extra) {
  std::fprintf(stderr, "\nlaunch %s by %s\n", names[function].c_str(),
               std::getenv("PYTEST_CURRENT_TEST"));
  return emulators(cuLaunchKernel, __func__)(function, grid_x, grid_y, grid_z, block_x, block_y,
                                             block_z, shared, stream, parameters, extra);
}
