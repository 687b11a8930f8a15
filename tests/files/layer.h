// This layer intercepts the library's system calls, to record them and to inject faults.
// It applies Windows' rules on every system, since neither Wine nor every file system does.
#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <thread>

namespace layer {

enum class Fault : std::uint8_t { kNone, kError, kInterrupt, kShort };

struct Settings {
  Fault fault = Fault::kNone;
  int64_t fault_at = 0;  // among the calls that can have that fault
  bool refuses_direct_open = false;
  bool refuses_direct_moves = false;
  bool lacks_queue = false;  // Linux
  bool refuses_lock = false;
  int64_t sector = 4096;  // Windows can be told of a larger one.
  int64_t disk_bytes = INT64_MAX;
  int64_t valid_length = 0;         // of the test's one file, at the start
  bool tells_valid_length = false;  // Windows: NTFS does, and Wine does not.
  size_t threads_to_meet = 0;  // Each direct operation waits until so many threads have had one.
};

struct Record {
  std::string faulted;  // the function
  bool fault_lost_data = false;
  int64_t misaligned = 0;
  int64_t mixed = 0;  // buffered calls on a page with a direct one in flight, in whichever file
  int64_t zero_filled = 0;  // bytes between the valid length and writes that began past it
  int64_t most_in_flight = 0;
  int64_t largest = 0;
  int64_t direct_bytes = 0;
  int64_t buffered_bytes = 0;
  int64_t open_handles = 0;
  int64_t memory = 0;
  int64_t most_memory = 0;
  bool has_queue = true;
  std::set<std::thread::id> threads;
};

void arm(const Settings& settings);
Record disarm();

// Counts this thread among `threads_to_meet`, and waits for the others.
void meet_other_threads();

// The system's codes for an I/O error and a full disk.
extern const int32_t kIoError, kDiskFull;

// The rest is for each system's hooks.

void install();
Settings settings();  // The defaults, unless it is armed.

enum class Call : std::uint8_t { kPlain, kInterruptible, kMove, kMoveResult };
Fault enter(const char* function, Call kind);

// False if it is misaligned or refused. `key` tells it from this thread's others.
bool start_direct(uint64_t key, bool is_write, const void* memory, int64_t bytes, int64_t offset);
void end_direct(uint64_t key);
void note_buffered(bool is_write, int64_t bytes, int64_t offset);
int64_t valid_length();
void note_handles(int64_t change);
void note_memory(int64_t change);
void note_no_queue();

// What a short transfer moves: whole sectors if it is direct, and otherwise an odd number.
int64_t shortened(int64_t bytes, bool is_direct);

}  // namespace layer
