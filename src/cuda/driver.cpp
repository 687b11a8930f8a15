#include "cuda/driver.h"

#include <string>

#include "core/error.h"
#include "platform/shared_library.h"

namespace dw::cuda {
namespace {

constexpr int kOldestVersion = 12000;
constexpr const char* kInstall = "Install NVIDIA driver 525 or later (528 on Windows).";

const char* remedy(Result result) {
  switch (result) {
    case 2: return "The GPU is out of memory. Use a smaller batch, or free torch's cache.";
    case 3: return "CUDA cannot be used after a fork. Start workers with the 'spawn' method.";
    case 100:
    case 101: return "Check that nvidia-smi lists the GPU, and check CUDA_VISIBLE_DEVICES.";
    case 221:
    case 222: return "This GPU needs our PTX, and so driver 575 or later. Update the driver.";
    case 803:
    case 804: return "The driver's parts do not match. Restart the machine, or reinstall it.";
    case 700:
    case 702:
    case 710:
    case 714:
    case 715:
    case 716:
    case 717:
    case 718:
    case 719:
      return "A kernel has failed, perhaps an earlier one, and CUDA cannot recover. Restart the "
             "program; CUDA_LAUNCH_BLOCKING=1 shows which kernel it is.";
    default: return "Run ds_doctor, and update the NVIDIA driver if that fails too.";
  }
}

template <class Function>
void find(void* library, const char* name, Function& function) {
  function = reinterpret_cast<Function>(platform::find_function(library, name));
  if (function == nullptr) {
    throw Error(DW_FAILED, std::string("The NVIDIA driver has no ") + name + ". " + kInstall);
  }
}

Driver load() {
  void* library = platform::open_cuda_driver();
  if (library == nullptr) {
    throw Error(DW_FAILED, std::string("There is no NVIDIA driver. ") + kInstall);
  }
  Driver found{};
  Result (*get_version)(int* version) = nullptr;
  Result (*initialize)(unsigned flags) = nullptr;
  find(library, "cuDriverGetVersion", get_version);
  find(library, "cuGetErrorName", found.get_error_name);
  found.check(get_version(&found.version), "read the driver's version");
  if (found.version < kOldestVersion) {
    throw Error(DW_FAILED, "The NVIDIA driver is too old: it supports CUDA " +
                               std::to_string(found.version / 1000) + "." +
                               std::to_string(found.version % 1000 / 10) + ", not 12. " + kInstall);
  }
  find(library, "cuInit", initialize);
  find(library, "cuDeviceGetCount", found.device_count);
  find(library, "cuDeviceGet", found.get_device);
  find(library, "cuDeviceGetAttribute", found.get_attribute);
  find(library, "cuDeviceGetName", found.get_name);
  find(library, "cuDevicePrimaryCtxRetain", found.retain_primary_context);
  find(library, "cuCtxPushCurrent_v2", found.push_context);  // The plain names are an older ABI.
  find(library, "cuCtxPopCurrent_v2", found.pop_context);
  find(library, "cuCtxSynchronize", found.synchronize);
  find(library, "cuMemHostRegister_v2", found.register_host);
  find(library, "cuMemHostUnregister", found.unregister_host);
  find(library, "cuStreamIsCapturing", found.is_capturing);
  find(library, "cuModuleLoadData", found.load_module);
  find(library, "cuModuleGetFunction", found.get_function);
  find(library, "cuLaunchKernel", found.launch);
  find(library, "cuGraphCreate", found.create_graph);
  find(library, "cuGraphAddKernelNode", found.add_kernel_node);
  found.add_edges = reinterpret_cast<decltype(found.add_edges)>(
      platform::find_function(library, "cuGraphAddDependencies_v2"));
  find(library, "cuGraphInstantiateWithFlags", found.instantiate_graph);
  find(library, "cuGraphLaunch", found.launch_graph);
  find(library, "cuGraphDestroy", found.destroy_graph);
  find(library, "cuGraphExecDestroy", found.destroy_executable);
  found.check(initialize(0), "start CUDA");
  return found;
}

}  // namespace

void Driver::check(Result result, const char* action) const {
  if (result == 0) return;
  const char* name = nullptr;
  if (get_error_name(result, &name) != 0 || name == nullptr) name = "an unknown error";
  throw Error(DW_FAILED, std::string("Could not ") + action + ": " + name + " (" +
                             std::to_string(result) + "). " + remedy(result));
}

const Driver& driver() {
  static const Driver loaded = load();
  return loaded;
}

}  // namespace dw::cuda
