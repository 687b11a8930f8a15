// A stand-in for the CUDA runtime, which gives torch one GPU: the emulator's first.
//
// It is loaded before torch, so these definitions take the place of libcudart's. Memory, pinning
// and captures are the emulator's. Every stream's work is complete as soon as it is queued.
#include <cuda_runtime_api.h>

#include <chrono>
#include <cstdlib>
#include <cstring>
#include <string_view>
#include <utility>

#include "../emulator/emulator.h"

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name,misc-use-internal-linkage)
struct CUstream_st {
  int priority;
};

struct CUevent_st {
  std::chrono::steady_clock::time_point time;
};

namespace {

constexpr size_t kMemoryBytes = size_t{8} << 30;
constexpr size_t kPageBytes = 4096;

thread_local cudaError_t last_error = cudaSuccess;

cudaError_t unless(bool is_fine, cudaError_t error) {
  return is_fine ? cudaSuccess : last_error = error;
}

template <class T, class Value>
cudaError_t give(T* out, Value value) {
  *out = value;
  return cudaSuccess;
}

cudaError_t wait() {
  return unless(emulator_break_capture() == 0, cudaErrorStreamCaptureUnsupported);
}

}  // namespace

extern "C" {

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }

// The device

cudaError_t cudaDriverGetVersion(int* version) { return give(version, CUDART_VERSION); }
cudaError_t cudaGetDeviceCount(int* count) { return give(count, 1); }
cudaError_t cudaGetDevice(int* device) { return give(device, 0); }
cudaError_t cudaSetDevice(int device) { return unless(device == 0, cudaErrorInvalidDevice); }
cudaError_t cudaDeviceSynchronize() { return wait(); }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  constexpr std::string_view kName = "Simulated GPU";
  *properties = {};
  kName.copy(properties->name, kName.size());
  properties->major = 8;
  properties->minor = 6;
  properties->totalGlobalMem = kMemoryBytes;
  properties->multiProcessorCount = 28;
  properties->warpSize = 32;
  properties->maxThreadsPerBlock = 1024;
  properties->maxThreadsPerMultiProcessor = 1536;
  return unless(device == 0, cudaErrorInvalidDevice);
}

// Memory

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return give(free, *total = kMemoryBytes);
}

cudaError_t cudaMalloc(void** start, size_t bytes) {
  *start = bytes <= kMemoryBytes ? emulator_allocate(bytes) : nullptr;
  return unless(*start != nullptr, cudaErrorMemoryAllocation);
}

cudaError_t cudaFree(void* start) {
  emulator_free(start);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind /*kind*/,
                            cudaStream_t /*stream*/) {
  std::memmove(emulator_host_view(to), emulator_host_view(from), bytes);
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  return cudaMemcpyAsync(to, from, bytes, kind, nullptr);
}

cudaError_t cudaHostRegister(void* start, size_t bytes, unsigned /*flags*/) {
  return unless(emulator_register(start, bytes) == 0, cudaErrorHostMemoryAlreadyRegistered);
}

cudaError_t cudaHostUnregister(void* start) {
  return unless(emulator_unregister(start) == 0, cudaErrorHostMemoryNotRegistered);
}

cudaError_t cudaHostAlloc(void** start, size_t bytes, unsigned flags) {
  const size_t whole_pages = ((bytes / kPageBytes) + 1) * kPageBytes;
  *start = std::aligned_alloc(kPageBytes, whole_pages);
  if (*start == nullptr) return last_error = cudaErrorMemoryAllocation;
  return cudaHostRegister(*start, whole_pages, flags);
}

cudaError_t cudaFreeHost(void* start) {
  const cudaError_t result = cudaHostUnregister(start);
  std::free(start);
  return result;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  *attributes = {};
  if (emulator_is_registered(address) != 0) attributes->type = cudaMemoryTypeHost;
  if (emulator_host_view(address) != address) attributes->type = cudaMemoryTypeDevice;
  return cudaSuccess;
}

// Streams. torch keeps them until the process ends.

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  return give(greatest, -3);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned /*flags*/, int priority) {
  return give(stream, new CUstream_st{priority});
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  return give(priority, stream == nullptr ? 0 : stream->priority);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return emulator_is_capturing(stream) != 0 ? wait() : cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t /*stream*/) { return cudaSuccess; }

cudaError_t cudaStreamWaitEvent(cudaStream_t /*stream*/, cudaEvent_t /*event*/,
                                unsigned /*flags*/) {
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  const bool is_active = emulator_is_capturing(stream) != 0;
  return give(status, is_active ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* /*id*/, cudaGraph_t* /*graph*/,
                                     const cudaGraphNode_t** /*nodes*/,
                                     const cudaGraphEdgeData** /*edges*/, size_t* /*count*/) {
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* /*mode*/) {
  return cudaSuccess;
}

// Events

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  return give(event, new CUevent_st{});
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t /*stream*/) {
  return give(&event->time, std::chrono::steady_clock::now());
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned /*flags*/) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t /*event*/) { return cudaSuccess; }
cudaError_t cudaEventSynchronize(cudaEvent_t /*event*/) { return cudaSuccess; }

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  const std::chrono::duration<float, std::milli> elapsed = end->time - start->time;
  return give(milliseconds, elapsed.count());
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name,misc-use-internal-linkage)
