#pragma once

namespace dw::platform {

using Work = void (*)(void* context) noexcept;

// Runs `work` on the calling thread and on up to `helpers` sleeping ones, and waits for them.
// A helper that wakes after the caller has finished skips its turn. Works after a fork.
void run_on_pool(int helpers, Work work, void* context);

}  // namespace dw::platform
