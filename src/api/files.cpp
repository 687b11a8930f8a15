#include <list>
#include <string>
#include <system_error>

#include "api/counters.h"
#include "api/status.h"
#include "io/worker.h"

struct dw_file_engine {
  explicit dw_file_engine(int64_t block_size) : schedule(block_size) {}
  dw_file_engine(const dw_file_engine&) = delete;
  dw_file_engine& operator=(const dw_file_engine&) = delete;
  ~dw_file_engine() { schedule.close(); }

  dw::io::Schedule schedule;
  std::list<dw::io::Worker> workers;
};

namespace {

void require_range(const char* name, int64_t value, int64_t least, int64_t most) {
  if (value < least || value > most) {
    dw::refuse(std::string(name) + " is " + std::to_string(value) + ", but must be from " +
               std::to_string(least) + " to " + std::to_string(most));
  }
}

}  // namespace

dw_status dw_create_file_engine(const dw_file_settings* settings, dw_file_engine** engine) {
  return dw::guarded([&] {
    if (settings == nullptr || engine == nullptr) dw::refuse("settings or engine is null");
    require_range("block_size", settings->block_size, 1, 1 << 30);
    require_range("queue_depth", settings->queue_depth, 1, 1 << 16);
    require_range("intra_op_parallelism", settings->threads, 1, 1 << 10);
    auto created = std::make_unique<dw_file_engine>(settings->block_size);
    try {
      for (int64_t each = 0; each < settings->threads; ++each) {
        created->workers.emplace_back(created->schedule,
                                      static_cast<size_t>(settings->queue_depth));
      }
    } catch (const std::system_error&) {
      throw dw::Error(DW_FAILED, "The system refused another thread. Lower intra_op_parallelism.");
    }
    *engine = created.release();
  });
}

void dw_destroy_file_engine(dw_file_engine* engine) { delete engine; }

dw_status dw_start_transfer(dw_file_engine* engine, dw_transfer* transfer) {
  return dw::guarded([&] {
    if (engine == nullptr || transfer == nullptr) dw::refuse("engine or transfer is null");
    require_range("file_offset", transfer->offset, 0, int64_t{1} << 60);
    require_range("the buffer's size", transfer->bytes, 0, int64_t{1} << 60);
    if (transfer->memory == nullptr && transfer->bytes > 0) dw::refuse("the buffer has no memory");
    if ((transfer->path == nullptr) == (transfer->handle == dw::platform::kNoHandle)) {
      dw::refuse("give either a path or a handle");
    }
    engine->schedule.add(*transfer);
    ++dw::file_transfers;
  });
}

int32_t dw_await_transfers(dw_file_engine* engine, int32_t milliseconds) {
  const std::chrono::milliseconds patience(milliseconds);
  return engine == nullptr || engine->schedule.wait_for_all(patience) ? 1 : 0;
}
