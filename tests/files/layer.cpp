#include "layer.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <map>
#include <mutex>

namespace layer {
namespace {

struct State {
  std::mutex mutex;
  Settings settings;
  Record record;
  std::map<std::pair<std::thread::id, uint64_t>, std::pair<int64_t, int64_t>> in_flight;
};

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

bool start_direct(uint64_t key, const void* memory, int64_t bytes, int64_t offset) {
  meet_other_threads();
  bool is_accepted = true;
  if_armed([&](State& state) {
    Record& record = state.record;
    const bool is_aligned =
        (reinterpret_cast<int64_t>(memory) | bytes | offset) % state.settings.sector == 0;
    record.misaligned += is_aligned ? 0 : 1;
    is_accepted = is_aligned && !state.settings.refuses_direct_moves;
    if (!is_accepted) return;
    state.in_flight[{std::this_thread::get_id(), key}] = {offset, offset + bytes};
    record.most_in_flight = std::max<int64_t>(record.most_in_flight, std::ssize(state.in_flight));
    record.largest = std::max(record.largest, bytes);
    record.direct_bytes += bytes;
  });
  return is_accepted;
}

void end_direct(uint64_t key) {
  if_armed([&](State& state) { state.in_flight.erase({std::this_thread::get_id(), key}); });
}

void note_buffered(int64_t bytes, int64_t offset) {
  if_armed([&](State& state) {
    state.record.buffered_bytes += bytes;
    for (const auto& [key, range] : state.in_flight) {
      if (offset < range.second && range.first < offset + bytes) ++state.record.mixed;
    }
  });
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
