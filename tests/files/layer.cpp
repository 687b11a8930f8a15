#include "layer.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <map>
#include <mutex>

namespace layer {
namespace {

struct Range {
  int64_t first;
  int64_t last;
  bool is_write;
};

struct State {
  std::mutex mutex;
  Settings settings;
  Record record;
  std::map<std::pair<std::thread::id, uint64_t>, Range> in_flight;
  int64_t valid_length = 0;
};

// Models NTFS: the valid length advances when a write ends, and a gap before a write is zeroed.
void begin_write(State& state, int64_t offset) {
  state.record.zero_filled += std::max<int64_t>(offset - state.valid_length, 0);
  state.valid_length = std::max(state.valid_length, offset);
}

void end_write(State& state, int64_t last) {
  state.valid_length = std::max(state.valid_length, last);
}

std::atomic<State*> armed{nullptr};

template <class Body>
void if_armed(const Body& body) {
  if (State* state = armed) {
    const std::scoped_lock lock(state->mutex);
    body(*state);
  }
}

}  // namespace

void meet_other_threads() {
  for (int turn = 0; turn < 5000; ++turn) {
    bool have_met = true;
    if_armed([&](State& state) {
      state.record.threads.insert(std::this_thread::get_id());
      have_met = state.record.threads.size() >= state.settings.threads_to_meet;
    });
    if (have_met) return;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

void arm(const Settings& settings) {
  static std::once_flag once;
  std::call_once(once, install);
  auto* state = new State;
  state->settings = settings;
  state->valid_length = settings.valid_length;
  delete armed.exchange(state);
}

Record disarm() {
  const std::unique_ptr<State> state(armed.exchange(nullptr));
  return state->record;
}

Settings settings() {
  Settings found;
  if_armed([&](State& state) { found = state.settings; });
  return found;
}

Fault enter(const char* function, Call kind) {
  Fault fault = Fault::kNone;
  if_armed([&](State& state) {
    const Fault wanted = state.settings.fault;
    const bool applies = wanted == Fault::kError ||
                         (wanted == Fault::kShort && kind == Call::kMove) ||
                         (wanted == Fault::kInterrupt && kind != Call::kPlain);
    if (!applies || state.settings.fault_at-- != 0) return;
    fault = wanted;
    state.record.faulted = function;
    state.record.fault_lost_data = wanted == Fault::kError && kind >= Call::kMove;
  });
  return fault;
}

bool start_direct(uint64_t key, bool is_write, const void* memory, int64_t bytes, int64_t offset) {
  meet_other_threads();
  bool is_accepted = true;
  if_armed([&](State& state) {
    Record& record = state.record;
    const bool is_aligned =
        (reinterpret_cast<int64_t>(memory) | bytes | offset) % state.settings.sector == 0;
    record.misaligned += is_aligned ? 0 : 1;
    is_accepted = is_aligned && !state.settings.refuses_direct_moves;
    if (!is_accepted) return;
    state.in_flight[{std::this_thread::get_id(), key}] = {
        .first = offset, .last = offset + bytes, .is_write = is_write};
    if (is_write) begin_write(state, offset);
    record.most_in_flight = std::max<int64_t>(record.most_in_flight, std::ssize(state.in_flight));
    record.largest = std::max(record.largest, bytes);
    record.direct_bytes += bytes;
  });
  return is_accepted;
}

void end_direct(uint64_t key) {
  if_armed([&](State& state) {
    const auto ended = state.in_flight.extract({std::this_thread::get_id(), key});
    if (ended && ended.mapped().is_write) end_write(state, ended.mapped().last);
  });
}

void note_buffered(bool is_write, int64_t bytes, int64_t offset) {
  if_armed([&](State& state) {
    state.record.buffered_bytes += bytes;
    for (const auto& [key, range] : state.in_flight) {
      if (offset < range.last && range.first < offset + bytes) ++state.record.mixed;
    }
    if (!is_write) return;
    begin_write(state, offset);
    end_write(state, offset + bytes);
  });
}

int64_t valid_length() {
  int64_t length = 0;
  if_armed([&](State& state) { length = state.valid_length; });
  return length;
}

void note_handles(int64_t change) {
  if_armed([&](State& state) { state.record.open_handles += change; });
}

void note_memory(int64_t change) {
  if_armed([&](State& state) {
    state.record.memory += change;
    state.record.most_memory = std::max(state.record.most_memory, state.record.memory);
  });
}

void note_no_queue() {
  if_armed([&](State& state) { state.record.has_queue = false; });
}

int64_t shortened(int64_t bytes, bool is_direct) {
  const int64_t sector = settings().sector;
  return is_direct ? std::max(sector, bytes / 2 / sector * sector)
                   : std::min(bytes, (bytes / 2) | 1);
}

}  // namespace layer
