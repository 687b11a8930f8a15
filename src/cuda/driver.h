// The CUDA driver API, loaded when it is first needed. All but one function is in driver 525.
#pragma once

#include <cstddef>

namespace dw::cuda {

using Result = int;

// CUDA_KERNEL_NODE_PARAMS_v1
struct KernelNode {
  void* function;
  unsigned grid_x, grid_y, grid_z;
  unsigned block_x, block_y, block_z;
  unsigned shared_bytes;
  void** parameters;
  void** extra;
};

// CUgraphEdgeData
struct Edge {
  unsigned char from_port, to_port, type;
  unsigned char reserved[5];  // NOLINT(*-avoid-c-arrays)
};

struct Driver {
  int version;  // 12040 for CUDA 12.4

  Result (*get_error_name)(Result result, const char** name);
  Result (*device_count)(int* count);
  Result (*get_device)(int* device, int ordinal);
  Result (*get_attribute)(int* value, int attribute, int device);
  Result (*get_name)(char* name, int length, int device);
  Result (*retain_primary_context)(void** context, int device);
  Result (*push_context)(void* context);
  Result (*pop_context)(void** context);
  Result (*synchronize)();
  Result (*register_host)(void* start, size_t bytes, unsigned flags);
  Result (*unregister_host)(void* start);
  Result (*is_capturing)(void* stream, int* status);
  Result (*load_module)(void** module, const void* image);
  Result (*get_function)(void** function, void* module, const char* name);
  Result (*launch)(void* function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                   unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                   void* stream, void** parameters, void** extra);
  Result (*create_graph)(void** graph, unsigned flags);
  Result (*add_kernel_node)(void** node, void* graph, void* const* after, size_t count,
                            const KernelNode* kernel);
  // Null before driver 545.
  Result (*add_edges)(void* graph, void* const* from, void* const* to, const Edge* edges,
                      size_t count);
  Result (*instantiate_graph)(void** executable, void* graph, unsigned long long flags);
  Result (*launch_graph)(void* executable, void* stream);
  Result (*destroy_graph)(void* graph);
  Result (*destroy_executable)(void* executable);

  // Throws with the cause and the remedy, unless `result` is success.
  void check(Result result, const char* action) const;
};

// Throws if there is no usable driver. The next call tries again.
const Driver& driver();

}  // namespace dw::cuda
