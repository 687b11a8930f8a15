#pragma once

#include <atomic>
#include <cstdint>

#include "api/status.h"

namespace dw {

inline std::atomic<std::int64_t> optimizer_calls{0};
inline std::atomic<std::int64_t> inference_calls{0};
inline std::atomic<std::int64_t> graph_replays{0};
inline std::atomic<std::int64_t> quantizer_calls{0};
inline std::atomic<std::int64_t> file_transfers{0};
inline std::atomic<std::int64_t> checksum_calls{0};

// Runs body(on_cpu) as an entry point of the inference and training layers.
template <class Given, class Body>
dw_status counted(const Given* given, const dw_executor* executor, const Body& body) {
  return guarded([&] {
    if (given == nullptr || executor == nullptr) refuse("the arguments or the executor are null");
    body(executor->gpu == DW_CPU);
    ++inference_calls;
  });
}

}  // namespace dw
