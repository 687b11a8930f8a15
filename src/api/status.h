// Turns C++ exceptions into the C interface's status codes and error messages.
#pragma once

#include <exception>
#include <new>

#include "core/error.h"
#include "deepwheel.h"

namespace dw {

// Keeps `message` for dw_last_error(), and returns `status`.
dw_status fail(dw_status status, const char* message) noexcept;

// Runs `body`, and turns an exception into a status. Every entry point that returns a status uses
// this, so that no exception reaches C.
template <class Body>
dw_status guarded(const Body& body) noexcept {
  try {
    body();
    return DW_OK;
  } catch (const Error& error) {
    return fail(error.status(), error.what());
  } catch (const std::bad_alloc&) {
    return fail(DW_OUT_OF_MEMORY, "out of memory: close other programs, or use a smaller model");
  } catch (const std::exception& error) {
    return fail(DW_FAILED, error.what());
  }
}

}  // namespace dw
