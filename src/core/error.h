// The library's exception type.
#pragma once

#include <stdexcept>
#include <string>

#include "deepwheel.h"

namespace dw {

// A failure that the API layer turns into a status and a message.
class Error : public std::runtime_error {
 public:
  Error(dw_status status, const std::string& message)
      : std::runtime_error(message), status_(status) {}

  [[nodiscard]] dw_status status() const { return status_; }

 private:
  dw_status status_;
};

// Throws the error for a bad argument.
[[noreturn]] inline void refuse(const std::string& message) {
  throw Error(DW_BAD_ARGUMENT, message);
}

}  // namespace dw
