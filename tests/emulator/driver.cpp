// The emulator's form of the CUDA driver API, with the driver's numbers for errors and attributes.
#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "emulator.h"
#include "machine.h"

namespace {

using emulator::Kernel;

enum Result : std::int16_t {
  kSuccess = 0,
  kInvalidValue = 1,
  kNotInitialized = 3,
  kInvalidDevice = 101,
  kInvalidImage = 200,
  kInvalidContext = 201,
  kNoBinaryForGpu = 209,
  kInvalidHandle = 400,
  kNotFound = 500,
  kAlreadyRegistered = 712,
  kNotRegistered = 713,
  kCaptureUnsupported = 900,
  kCaptureInvalidated = 901,
};

// Each GPU's compute capability. Its entry's address is its context.
constexpr std::array kGpus{86, 61, 70, 75, 80, 89, 90, 100, 120, 130, 52, 86, 62, 72, 87, 101};

constexpr int kMultiprocessors = 6;  // few, so that a test's matrices can fill them

struct Handle {  // of a module, or of a function in it
  const int* context;
  const Kernel* kernel;
};

struct Launch {
  const Kernel* kernel;
  std::vector<char> arguments;
  unsigned blocks;
  unsigned threads;
};

struct KernelNode {
  const Handle* function;
  unsigned grid_x, grid_y, grid_z;
  unsigned block_x, block_y, block_z;
  unsigned shared_bytes;
  void** parameters;
  void** extra;
};

// Only chains: each node follows the one before it.
struct Graph {
  std::deque<Launch> nodes;
  const int* context;
  bool lacks_an_edge = false;  // to its last node
};

struct Driver {
  std::recursive_mutex mutex;
  int version = 12000;
  bool is_initialized = false;
  bool backwards = false;
  std::string failing;
  int failure = 0;
  std::deque<Handle> handles;
  std::map<const char*, size_t> registered;  // bytes, by start
  void* capturing = nullptr;
  bool is_capture_broken = false;
  std::vector<Launch> graph;
  std::int64_t live_graphs = 0;
  std::int64_t launches = 0;
  std::int64_t programmatic_edges = 0;
  bool skips_kernels = false;
  std::map<const Kernel*, std::int64_t> runs;
  void* last_stream = nullptr;
  int last_gpu = -1;
};

Driver& driver() {
  static auto* const state = new Driver;  // torch frees pinned memory at exit.
  return *state;
}

thread_local std::array<const int*, 8> contexts{};
thread_local size_t depth = 0;

const int* current() { return depth == 0 ? nullptr : contexts[depth - 1]; }
bool is_gpu(int device) { return device >= 0 && static_cast<size_t>(device) < kGpus.size(); }

// Runs the body of a driver function, unless it has to fail.
template <class Body>
int call(const char* function, const Body& body, bool needs_init = true) {
  const std::scoped_lock lock(driver().mutex);
  if (driver().failing == function) {
    driver().failing.clear();
    return driver().failure;
  }
  return needs_init && !driver().is_initialized ? kNotInitialized : body();
}

bool is_jetson(int gpu) { return gpu == 62 || gpu == 72 || gpu == 87 || gpu == 101; }

Result check_image(const char* image, int gpu) {
  if (reinterpret_cast<std::uintptr_t>(image) % 8 != 0) return kInvalidImage;
  if (std::memcmp(image, "\177ELF", 4) != 0) {
    const char* target = std::strstr(image, ".target sm_");
    if (target == nullptr) return kInvalidImage;
    return std::strtol(target + 11, nullptr, 10) <= gpu ? kSuccess : kNoBinaryForGpu;
  }
  // The architecture is in e_flags: its first byte up to ELF ABI 7, its second from 8 on.
  const int built = static_cast<unsigned char>(image[image[8] >= 8 ? 49 : 48]);
  if (is_jetson(gpu) || is_jetson(built)) return built == gpu ? kSuccess : kNoBinaryForGpu;
  return built / 10 == gpu / 10 && built <= gpu ? kSuccess : kNoBinaryForGpu;
}

int run(const Launch& launch) {
  ++driver().runs[launch.kernel];
  if (driver().skips_kernels) return kSuccess;
  return emulator::run_grid(*launch.kernel, launch.arguments.data(), launch.blocks, launch.threads,
                            driver().backwards);
}

Result check_launch(const KernelNode& node) {
  if (current() == nullptr) return kInvalidContext;
  if (current() != node.function->context) return kInvalidHandle;
  const bool is_flat =
      node.grid_y == 1 && node.grid_z == 1 && node.block_y == 1 && node.block_z == 1;
  const bool has_blocks = node.grid_x >= 1 && node.grid_x <= INT32_MAX;
  const bool has_warps = node.block_x >= 1 && node.block_x <= 1024 && node.block_x % 32 == 0;
  const bool fits = node.shared_bytes == 0 && node.function->kernel->argument_bytes <= 4096;
  return is_flat && has_blocks && has_warps && fits ? kSuccess : kInvalidValue;
}

Launch copied(const KernelNode& node, const void* arguments) {
  const Kernel* kernel = node.function->kernel;
  const auto* bytes = static_cast<const char*>(arguments);
  return {kernel, {bytes, bytes + kernel->argument_bytes}, node.grid_x, node.block_x};
}

void count_launch(void* stream) {
  ++driver().launches;
  driver().last_stream = stream;
  driver().last_gpu = static_cast<int>(current() - kGpus.data());
}

bool is_captured(const void* stream) { return stream != nullptr && stream == driver().capturing; }

}  // namespace

EMULATOR_API int cuDriverGetVersion(int* version) {
  *version = driver().version;
  return kSuccess;
}

EMULATOR_API int cuGetErrorName(int result, const char** name) {
  *name = nullptr;
  if (result == 700) *name = "CUDA_ERROR_ILLEGAL_ADDRESS";
  if (result == 719) *name = "CUDA_ERROR_LAUNCH_FAILED";
  return *name == nullptr ? kInvalidValue : kSuccess;
}

EMULATOR_API int cuInit(unsigned flags) {
  const auto start = [&]() -> int {
    driver().is_initialized = flags == 0;
    return flags == 0 ? kSuccess : kInvalidValue;
  };
  return call("cuInit", start, /*needs_init=*/false);
}

EMULATOR_API int cuDeviceGetCount(int* count) {
  return call("cuDeviceGetCount", [&]() -> int {
    *count = kGpus.size();
    return kSuccess;
  });
}

EMULATOR_API int cuDeviceGet(int* device, int ordinal) {
  return call("cuDeviceGet", [&]() -> int {
    *device = ordinal;
    return is_gpu(ordinal) ? kSuccess : kInvalidDevice;
  });
}

EMULATOR_API int cuDeviceGetAttribute(int* value, int attribute, int device) {
  return call("cuDeviceGetAttribute", [&]() -> int {
    if (!is_gpu(device)) return kInvalidValue;
    if (attribute == 16) {
      *value = kMultiprocessors;
      return kSuccess;
    }
    if (attribute != 75 && attribute != 76) return kInvalidValue;
    const int capability = kGpus[static_cast<size_t>(device)];
    *value = attribute == 75 ? capability / 10 : capability % 10;
    return kSuccess;
  });
}

EMULATOR_API int cuDeviceGetName(char* name, int length, int device) {
  return call("cuDeviceGetName", [&]() -> int {
    const int written = std::snprintf(name, static_cast<size_t>(length), "Emulated GPU %d", device);
    return written > 0 ? kSuccess : kInvalidValue;
  });
}

EMULATOR_API int cuDevicePrimaryCtxRetain(const int** context, int device) {
  return call("cuDevicePrimaryCtxRetain", [&]() -> int {
    if (!is_gpu(device)) return kInvalidDevice;
    *context = &kGpus[static_cast<size_t>(device)];
    return kSuccess;
  });
}

// torch asks these two.
EMULATOR_API int cuDevicePrimaryCtxGetState(int /*device*/, unsigned* flags, int* is_active) {
  *flags = 0;
  *is_active = 1;
  return kSuccess;
}

EMULATOR_API int cuCtxGetCurrent(const int** context) {
  *context = current() == nullptr ? kGpus.data() : current();
  return kSuccess;
}

EMULATOR_API int cuCtxPushCurrent_v2(const int* context) {
  return call("cuCtxPushCurrent_v2", [&]() -> int {
    if (context == nullptr || depth == contexts.size()) return kInvalidContext;
    contexts[depth++] = context;
    return kSuccess;
  });
}

EMULATOR_API int cuCtxPopCurrent_v2(const int** context) {
  return call("cuCtxPopCurrent_v2", [&]() -> int {
    if (depth == 0) return kInvalidContext;
    *context = contexts[--depth];
    return kSuccess;
  });
}

EMULATOR_API int cuCtxSynchronize() {
  return call("cuCtxSynchronize", [&]() -> int {
    return current() == nullptr ? kInvalidContext : emulator_break_capture();
  });
}

EMULATOR_API int cuMemHostRegister_v2(void* start, size_t bytes, unsigned flags) {
  return call("cuMemHostRegister", [&]() -> int {
    if (current() == nullptr) return kInvalidContext;
    if (bytes == 0 || flags != 1) return kInvalidValue;
    return emulator_register(start, bytes);
  });
}

EMULATOR_API int cuMemHostUnregister(void* start) {
  return call("cuMemHostUnregister", [&]() -> int {
    if (current() == nullptr) return kInvalidContext;
    return emulator_unregister(start);
  });
}

EMULATOR_API int cuStreamIsCapturing(void* stream, int* status) {
  return call("cuStreamIsCapturing", [&]() -> int {
    *status = is_captured(stream) ? 1 : 0;
    return current() == nullptr ? kInvalidContext : kSuccess;
  });
}

EMULATOR_API int cuModuleLoadData(Handle** module, const char* image) {
  return call("cuModuleLoadData", [&]() -> int {
    if (current() == nullptr) return kInvalidContext;
    if (driver().capturing != nullptr) return kCaptureUnsupported;
    *module = &driver().handles.emplace_back(Handle{current(), nullptr});
    return check_image(image, *current());
  });
}

EMULATOR_API int cuModuleGetFunction(Handle** function, const Handle* module, const char* name) {
  return call("cuModuleGetFunction", [&]() -> int {
    if (current() != module->context) return kInvalidContext;
    if (driver().capturing != nullptr) return kCaptureUnsupported;
    *function = &driver().handles.emplace_back(Handle{current(), Kernel::find(name)});
    return (*function)->kernel == nullptr ? kNotFound : kSuccess;
  });
}

EMULATOR_API int cuLaunchKernel(const Handle* function, unsigned blocks, unsigned grid_y,
                                unsigned grid_z, unsigned threads, unsigned block_y,
                                unsigned block_z, unsigned shared_bytes, void* stream,
                                void** parameters, void** extra) {
  return call("cuLaunchKernel", [&]() -> int {
    const KernelNode node{function, blocks,  grid_y,       grid_z,     threads,
                          block_y,  block_z, shared_bytes, parameters, extra};
    if (const Result result = check_launch(node); result != kSuccess) return result;
    const auto key = [&](int index) { return reinterpret_cast<std::uintptr_t>(extra[index]); };
    if (parameters != nullptr || key(0) != 1 || key(2) != 2 || key(4) != 0) return kInvalidValue;
    const size_t size = *static_cast<const size_t*>(extra[3]);
    if (size != function->kernel->argument_bytes) return kInvalidValue;

    count_launch(stream);
    if (!is_captured(stream)) return run(copied(node, extra[1]));
    driver().graph.push_back(copied(node, extra[1]));
    return kSuccess;
  });
}

EMULATOR_API int cuGraphCreate(Graph** graph, unsigned flags) {
  return call("cuGraphCreate", [&]() -> int {
    if (flags != 0) return kInvalidValue;
    *graph = new Graph{{}, current()};
    ++driver().live_graphs;
    return kSuccess;
  });
}

EMULATOR_API int cuGraphAddKernelNode(const Launch** added, Graph* graph,
                                      const Launch* const* after, size_t count,
                                      const KernelNode* node) {
  return call("cuGraphAddKernelNode", [&]() -> int {
    if (const Result result = check_launch(*node); result != kSuccess) return result;
    const bool follows = count == 1 && !graph->nodes.empty() && *after == &graph->nodes.back();
    if (!follows && (count != 0 || after != nullptr)) return kInvalidValue;
    if (graph->lacks_an_edge || node->extra != nullptr) return kInvalidValue;
    graph->lacks_an_edge = !follows && !graph->nodes.empty();
    *added = &graph->nodes.emplace_back(copied(*node, *node->parameters));
    return kSuccess;
  });
}

// Only a programmatic edge between the last two nodes. The kernels still run in turn.
EMULATOR_API int cuGraphAddDependencies_v2(Graph* graph, const Launch* const* from,
                                           const Launch* const* to, const char* edge,
                                           size_t count) {
  return call("cuGraphAddDependencies_v2", [&]() -> int {
    if (!graph->lacks_an_edge || count != 1 || *graph->context < 90) return kInvalidValue;
    const bool is_last = *from == &graph->nodes.end()[-2] && *to == &graph->nodes.back();
    if (!is_last || std::memcmp(edge, "\1\0\1\0\0\0\0", 8) != 0) return kInvalidValue;
    graph->lacks_an_edge = false;
    ++driver().programmatic_edges;
    return kSuccess;
  });
}

EMULATOR_API int cuGraphInstantiateWithFlags(Graph** executable, const Graph* graph,
                                             unsigned long long flags) {
  return call("cuGraphInstantiateWithFlags", [&]() -> int {
    if (flags != 0 || current() != graph->context || graph->lacks_an_edge) return kInvalidValue;
    *executable = new Graph(*graph);
    ++driver().live_graphs;
    return kSuccess;
  });
}

EMULATOR_API int cuGraphLaunch(const Graph* executable, void* stream) {
  return call("cuGraphLaunch", [&]() -> int {
    if (current() != executable->context) return kInvalidContext;
    if (is_captured(stream)) return kCaptureUnsupported;
    count_launch(stream);
    for (const Launch& launch : executable->nodes) {
      if (const int result = run(launch); result != kSuccess) return result;
    }
    return kSuccess;
  });
}

EMULATOR_API int cuGraphDestroy(const Graph* graph) {
  return call("cuGraphDestroy", [&]() -> int {
    delete graph;
    --driver().live_graphs;
    return emulator_break_capture();
  });
}

EMULATOR_API int cuGraphExecDestroy(const Graph* executable) { return cuGraphDestroy(executable); }

void emulator_fail_once(const char* function, int result) {
  driver().failing = function;
  driver().failure = result;
}

void emulator_begin_capture(void* stream) {
  driver().capturing = stream;
  driver().is_capture_broken = false;
  driver().graph.clear();
}

int emulator_break_capture() {
  if (driver().capturing == nullptr) return kSuccess;
  driver().is_capture_broken = true;
  return kCaptureUnsupported;
}

int emulator_end_capture() {
  driver().capturing = nullptr;
  return driver().is_capture_broken ? kCaptureInvalidated : kSuccess;
}

int emulator_register(const void* start, size_t bytes) {
  const std::scoped_lock lock(driver().mutex);
  if (emulator_is_registered(start) != 0) return kAlreadyRegistered;
  driver().registered[static_cast<const char*>(start)] = bytes;
  return kSuccess;
}

int emulator_unregister(const void* start) {
  const std::scoped_lock lock(driver().mutex);
  const bool was_known = driver().registered.erase(static_cast<const char*>(start)) == 1;
  return was_known ? kSuccess : kNotRegistered;
}

int emulator_is_registered(const void* address) {
  const std::scoped_lock lock(driver().mutex);
  const auto* byte = static_cast<const char*>(address);
  auto region = driver().registered.upper_bound(byte);
  if (region == driver().registered.begin()) return 0;
  --region;
  return byte < region->first + region->second ? 1 : 0;
}

int emulator_replay() {
  for (const Launch& launch : driver().graph) {
    if (const int result = run(launch); result != kSuccess) return result;
  }
  return kSuccess;
}

std::int64_t emulator_argument_bytes(const char* kernel) {
  const Kernel* found = Kernel::find(kernel);
  return found == nullptr ? -1 : static_cast<std::int64_t>(found->argument_bytes);
}

int emulator_is_capturing(const void* stream) { return is_captured(stream) ? 1 : 0; }
void emulator_set_version(int version) { driver().version = version; }
void emulator_run_warps_backwards(int backwards) { driver().backwards = backwards != 0; }
std::int64_t emulator_live_graphs() { return driver().live_graphs; }
std::int64_t emulator_programmatic_edges() { return driver().programmatic_edges; }
void emulator_skip_kernels() { driver().skips_kernels = true; }
std::int64_t emulator_launches() { return driver().launches; }
std::int64_t emulator_launches_of(const char* kernel) {
  return driver().runs[Kernel::find(kernel)];
}
void* emulator_last_stream() { return driver().last_stream; }
int emulator_last_gpu() { return driver().last_gpu; }
int emulator_context_depth() { return static_cast<int>(depth); }
