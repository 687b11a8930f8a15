#pragma once

#include <atomic>
#include <cstdint>

namespace dw {

inline std::atomic<std::int64_t> optimizer_calls{0};
inline std::atomic<std::int64_t> inference_calls{0};
inline std::atomic<std::int64_t> graph_replays{0};
inline std::atomic<std::int64_t> quantizer_calls{0};
inline std::atomic<std::int64_t> file_transfers{0};

}  // namespace dw
