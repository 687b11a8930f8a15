#include "platform/pool.h"

#include <atomic>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>

#ifdef _WIN32
#include <process.h>
#else
#include <unistd.h>
#endif

namespace dw::platform {
namespace {

class Pool {
 public:
  [[nodiscard]] bool belongs_to_this_process() const { return process_ == getpid(); }

  void run(int helpers, Work work, void* context) {
    const std::scoped_lock one_job_at_a_time(caller_);
    grow_to(helpers);
    std::unique_lock lock(state_);
    work_ = work;
    context_ = context;
    vacancies_ = helpers;
    lock.unlock();
    job_posted_.notify_all();
    work(context);
    lock.lock();
    vacancies_ = 0;
    job_done_.wait(lock, [&] { return busy_ == 0; });
  }

 private:
  void grow_to(int helpers) {
    try {
      for (; threads_ < helpers; ++threads_) std::thread([this] { serve(); }).detach();
    } catch (const std::exception&) {
      return;  // Out of threads: those that exist do all the work.
    }
  }

  void serve() {
    std::unique_lock lock(state_);
    while (true) {
      job_posted_.wait(lock, [&] { return vacancies_ > 0; });
      --vacancies_;
      ++busy_;
      lock.unlock();
      work_(context_);
      lock.lock();
      if (--busy_ == 0) job_done_.notify_one();
    }
  }

  int process_ = getpid();
  std::mutex caller_;
  std::mutex state_;
  std::condition_variable job_posted_;
  std::condition_variable job_done_;
  Work work_ = nullptr;
  void* context_ = nullptr;
  int threads_ = 0;
  int vacancies_ = 0;
  int busy_ = 0;
};

// Pools are never destroyed: Windows kills threads before it runs static destructors, and a forked
// child inherits the locks but not the threads that hold them.
std::atomic<Pool*> current_pool{nullptr};

Pool& pool() {
  Pool* existing = current_pool.load();
  if (existing != nullptr && existing->belongs_to_this_process()) return *existing;
  auto fresh = std::make_unique<Pool>();
  return current_pool.compare_exchange_strong(existing, fresh.get()) ? *fresh.release() : *existing;
}

}  // namespace

void run_on_pool(int helpers, Work work, void* context) { pool().run(helpers, work, context); }

}  // namespace dw::platform
