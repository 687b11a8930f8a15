// The entry points that describe the CUDA driver, the GPUs and the embedded device code.
#include "api/status.h"
#include "cuda/driver.h"
#include "cuda/gpu.h"

const char* dw_cuda_images() { return dw::cuda::image_names(); }

dw_status dw_describe_driver(int32_t* version, int32_t* gpu_count) {
  return dw::guarded([&] {
    if (version == nullptr || gpu_count == nullptr) dw::refuse("version or gpu_count is null");
    const dw::cuda::Driver& cuda = dw::cuda::driver();
    *version = cuda.version;
    cuda.check(cuda.device_count(gpu_count), "count the GPUs");
  });
}

dw_status dw_describe_gpu(int32_t ordinal, dw_gpu* gpu) {
  return dw::guarded([&] {
    if (gpu == nullptr) dw::refuse("gpu is null");
    const dw::cuda::Gpu found = dw::cuda::find_gpu(ordinal);
    *gpu = {};
    gpu->capability = found.capability;
    found.name.copy(gpu->name, sizeof gpu->name - 1);
    if (found.image != nullptr)
      std::string(found.image->name).copy(gpu->image, sizeof gpu->image - 1);
  });
}
