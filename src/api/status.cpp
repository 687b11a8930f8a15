// Each thread's last error message.
#include "api/status.h"

#include <array>
#include <string_view>

namespace {

// The message has a fixed buffer, so reporting cannot fail and a thread's exit destroys nothing.
thread_local std::array<char, 1024> last_error{};

}  // namespace

dw_status dw::fail(dw_status status, const char* message) noexcept {
  size_t length = 0;
  for (const char letter : std::string_view(message)) {
    if (length + 1 < last_error.size()) last_error[length++] = letter;
  }
  last_error[length] = '\0';
  return status;
}

const char* dw_last_error() { return last_error.data(); }
