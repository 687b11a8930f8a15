// Runs a grid: one block at a time, and one fiber for each thread.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace emulator {

struct Kernel {
  using Body = void (*)(const void* arguments);

  Kernel(const char* name, size_t argument_bytes, Body body) noexcept;
  static const Kernel* find(std::string_view name);

  const char* name;
  size_t argument_bytes;
  Body body;
  const Kernel* next;
};

// Returns 0, or the error that a GPU would give.
int run_grid(const Kernel& kernel, const void* arguments, unsigned blocks, unsigned threads,
             bool backwards);

// For a running kernel

struct Index {
  unsigned x;
};

Index thread_index();
Index block_index();
bool check_alignment(const void* address, size_t bytes);
void wait_for_block();
std::uint64_t exchange(unsigned mask, std::uint64_t value, unsigned distance);

}  // namespace emulator
