#include "cuda/gpu.h"

#include <array>
#include <map>
#include <mutex>
#include <string_view>

#include "core/error.h"
#include "cuda/driver.h"

namespace dw::cuda {

struct LoadedGpu {
  void* context = nullptr;
  int multiprocessors = 0;
  int image_capability = 0;
  std::map<std::string_view, void*> kernels;
};

namespace {

// CUdevice_attribute
enum Attribute : uint8_t { kMultiprocessors = 16, kMajor = 75, kMinor = 76 };

int attribute_of(int handle, Attribute attribute) {
  int value = 0;
  driver().check(driver().get_attribute(&value, attribute, handle), "query the GPU");
  return value;
}

bool is_jetson(int capability) {
  return capability == 62 || capability == 72 || capability == 87 || capability == 101;
}

// Whether a GPU can load the image. A cubin runs on later GPUs of its major version, but Jetson
// and desktop GPUs do not run each other's.
bool runs_on(const Image& image, int capability) {
  if (image.is_ptx) return image.capability <= capability;
  if (is_jetson(capability) || is_jetson(image.capability)) return image.capability == capability;
  return image.capability / 10 == capability / 10 && image.capability <= capability;
}

const Image* image_for(int capability) {
  for (const Image& image : images()) {
    if (runs_on(image, capability)) return &image;
  }
  return nullptr;
}

[[noreturn]] void refuse_gpu(const Gpu& gpu) {
  const char* remedy =
      gpu.capability < 60
          ? "deepwheel needs a GTX 10 or later. Move or offload the work to the CPU."
          : "Build deepwheel with this GPU in TORCH_CUDA_ARCH_LIST.";
  throw Error(DW_FAILED,
              gpu.name + " has compute capability " + std::to_string(gpu.capability / 10) + "." +
                  std::to_string(gpu.capability % 10) + ", but this build has code only for [" +
                  image_names() + "]. " + remedy);
}

void load_kernels(const Image& image, void* stream, LoadedGpu& gpu) {
  const Driver& cuda = driver();
  if (is_capturing(stream)) {
    throw Error(DW_FAILED,
                "deepwheel cannot load its kernels during a CUDA graph capture. Run the captured "
                "code once before capturing it.");
  }
  for (const Module& module : image.modules) {
    void* handle = nullptr;
    cuda.check(cuda.load_module(&handle, module.code), "load the kernels");
    for (const char* name : module.kernels) {
      cuda.check(cuda.get_function(&gpu.kernels[name], handle, name), "load the kernels");
    }
  }
}

LoadedGpu load(int ordinal, void* stream) {
  const Gpu found = find_gpu(ordinal);
  if (found.image == nullptr) refuse_gpu(found);
  LoadedGpu gpu;
  gpu.multiprocessors = attribute_of(found.handle, kMultiprocessors);
  gpu.image_capability = found.image->capability;
  gpu.context = primary_context(found);
  const CurrentContext current(gpu.context);
  load_kernels(*found.image, stream, gpu);
  return gpu;
}

const LoadedGpu& loaded(int ordinal, void* stream) {
  // Never destroyed or unloaded: at exit the driver may have gone first.
  struct Known {
    std::mutex mutex;
    std::map<int, LoadedGpu> gpus;
  };
  static auto* const known = new Known;
  const std::scoped_lock lock(known->mutex);
  const auto found = known->gpus.find(ordinal);
  if (found != known->gpus.end()) return found->second;
  return known->gpus.emplace(ordinal, load(ordinal, stream)).first->second;
}

}  // namespace

Gpu find_gpu(int ordinal) {
  const Driver& cuda = driver();
  int handle = 0;
  std::array<char, 256> name{};
  cuda.check(cuda.get_device(&handle, ordinal), "find the GPU");
  cuda.check(cuda.get_name(name.data(), name.size() - 1, handle), "query the GPU");
  const int capability = (10 * attribute_of(handle, kMajor)) + attribute_of(handle, kMinor);
  return {.handle = handle,
          .capability = capability,
          .name = name.data(),
          .image = image_for(capability)};
}

bool is_capturing(void* stream) {
  int status = 0;
  driver().check(driver().is_capturing(stream, &status), "query the stream");
  return status != 0;
}

int32_t as_grid(int64_t blocks) {
  if (blocks > INT32_MAX) refuse("the work needs more than 2^31 - 1 blocks. Use a smaller batch.");
  return static_cast<int32_t>(blocks);
}

void* primary_context(const Gpu& gpu) {
  void* context = nullptr;
  driver().check(driver().retain_primary_context(&context, gpu.handle), "open the GPU");
  return context;
}

CurrentContext::CurrentContext(void* context) {
  driver().check(driver().push_context(context), "use the GPU");
}

CurrentContext::~CurrentContext() {
  void* context = nullptr;
  driver().pop_context(&context);
}

Launcher::Launcher(int ordinal, void* stream)
    : gpu_(&loaded(ordinal, stream)), stream_(stream), current_(gpu_->context) {}

int Launcher::multiprocessors() const { return gpu_->multiprocessors; }

bool Launcher::can_start_early() const {
  return gpu_->image_capability >= 90 && driver().add_edges != nullptr;
}

void* Launcher::function(const char* kernel) const {
  const auto found = gpu_->kernels.find(kernel);
  if (found == gpu_->kernels.end()) {
    throw Error(DW_FAILED,
                std::string("This build has no kernel ") + kernel +
                    ". Build deepwheel without the DS_BUILD_ variable that left it out.");
  }
  return found->second;
}

void Launcher::launch_bytes(const char* kernel, int32_t blocks, const void* arguments,
                            size_t size) const {
  void* const found = function(kernel);
  if (blocks == 0) return;
  // Passed as one buffer, with its size. The numbers are the driver's keys for the two.
  // NOLINTBEGIN(performance-no-int-to-ptr)
  std::array<void*, 5> extra{reinterpret_cast<void*>(1), const_cast<void*>(arguments),
                             reinterpret_cast<void*>(2), &size, nullptr};
  // NOLINTEND(performance-no-int-to-ptr)
  const Result result = driver().launch(found, static_cast<unsigned>(blocks), 1, 1, kThreads, 1, 1,
                                        0, stream_, nullptr, extra.data());
  if (result != 0) driver().check(result, (std::string("launch the kernel ") + kernel).c_str());
}

}  // namespace dw::cuda
