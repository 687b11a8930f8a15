// Becomes bcryptprimitives.dll, which Wine 8 lacks and Rust code such as pydantic's imports.
#include <cstddef>

extern "C" {
// RtlGenRandom, by the name that advapi32.dll exports
__declspec(dllimport) unsigned char SystemFunction036(void* data, unsigned long size);

__declspec(dllexport) int ProcessPrng(unsigned char* data, size_t size) {
  return SystemFunction036(data, static_cast<unsigned long>(size));
}
}
