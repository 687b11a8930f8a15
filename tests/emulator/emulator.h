// A stand-in for NVIDIA's driver that runs the kernels' source on the CPU.
//
// It refuses what the real driver or a real GPU would: a missing or wrong context, an image for
// another card, a wrong argument size, a bad grid, a call that breaks a capture, a misaligned
// access, and a barrier that not every thread reaches. It cannot run cubins or inline PTX.
#pragma once

#include <cstddef>
#include <cstdint>

#ifdef _WIN32
#define EMULATOR_API extern "C" __declspec(dllexport)
#else
#define EMULATOR_API extern "C" __attribute__((visibility("default")))
#endif

// The next call of that driver function returns `result`.
EMULATOR_API void emulator_fail_once(const char* function, int result);
EMULATOR_API void emulator_set_version(int version);

// A missing barrier may show in only one of the two orders.
EMULATOR_API void emulator_run_warps_backwards(int backwards);

// Kernels are then counted and not run, so that the host's share of a call can be timed.
EMULATOR_API void emulator_skip_kernels();

// Launches on a capturing stream are kept, and run by each replay.
EMULATOR_API void emulator_begin_capture(void* stream);
EMULATOR_API int emulator_end_capture();  // Returns an error if a call has broken the capture.
EMULATOR_API int emulator_is_capturing(const void* stream);
EMULATOR_API int emulator_break_capture();  // Returns an error if there is a capture to break.
EMULATOR_API int emulator_replay();

// Pinned host memory, which the driver and the runtime share.
EMULATOR_API int emulator_register(const void* start, size_t bytes);
EMULATOR_API int emulator_unregister(const void* start);
EMULATOR_API int emulator_is_registered(const void* address);

// Device memory, on Linux; see memory.h. A host address is its own host view.
EMULATOR_API void* emulator_allocate(size_t bytes);
EMULATOR_API void emulator_free(void* start);
EMULATOR_API void* emulator_host_view(const void* address);

EMULATOR_API std::int64_t emulator_launches();                       // A graph counts as one.
EMULATOR_API std::int64_t emulator_launches_of(const char* kernel);  // in graphs too
EMULATOR_API std::int64_t emulator_live_graphs();
EMULATOR_API std::int64_t emulator_programmatic_edges();  // added to graphs so far
EMULATOR_API void* emulator_last_stream();
EMULATOR_API int emulator_last_gpu();
EMULATOR_API int emulator_context_depth();  // on this thread
EMULATOR_API std::int64_t emulator_argument_bytes(const char* kernel);
