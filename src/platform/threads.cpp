#include "platform/threads.h"

#include <thread>

#include "core/error.h"

namespace dw::platform {
namespace {

void run_on_gnu_openmp(const dw_executor& executor, Work work, void* context) {
  using Parallel = void (*)(Work work, void* context, unsigned threads, unsigned flags);
  reinterpret_cast<Parallel>(executor.openmp_entry)(work, context,
                                                    static_cast<unsigned>(executor.threads), 0);
}

// Intel's runtime picks the team's size itself, so threads past the limit return at once.
void run_on_intel_openmp(const dw_executor& executor, Work work, void* context) {
  struct Location {  // the runtime's ident_t
    int32_t reserved1;
    int32_t flags;
    int32_t reserved2;
    int32_t reserved3;
    const char* source;
  };
  struct Job {
    Work work;
    void* context;
    int32_t threads;
  };
  using Microtask = void (*)(const int32_t* global_id, const int32_t* team_id, Job* job);
  using ForkCall = void (*)(Location* location, int32_t arguments, Microtask task, ...);

  constexpr int32_t kCalledFromC = 2;
  static Location location{.reserved1 = 0,
                           .flags = kCalledFromC,
                           .reserved2 = 0,
                           .reserved3 = 0,
                           .source = ";deepwheel;run_on_threads;0;0;;"};
  const Microtask task = [](const int32_t* /*global_id*/, const int32_t* team_id, Job* job) {
    if (*team_id < job->threads) job->work(job->context);
  };
  Job job{.work = work, .context = context, .threads = executor.threads};
  reinterpret_cast<ForkCall>(executor.openmp_entry)(&location, 1, task, &job);
}

}  // namespace

void wait_until(const std::atomic<int64_t>& counter, int64_t least) {
  constexpr int64_t kSpins = 2000;
  for (int64_t spins = 0; counter.load(std::memory_order_acquire) < least; ++spins) {
    if (spins >= kSpins) std::this_thread::yield();
#ifdef __x86_64__
    __builtin_ia32_pause();
#else
    asm volatile("yield");
#endif
  }
}

void run_on_threads(const dw_executor& executor, Work work, void* context) {
  const bool has_entry = executor.openmp_entry != nullptr;
  if (executor.thread_source == DW_OWN_POOL) {
    run_on_pool(executor.threads - 1, work, context);
  } else if (executor.thread_source == DW_OPENMP_GNU && has_entry) {
    run_on_gnu_openmp(executor, work, context);
  } else if (executor.thread_source == DW_OPENMP_INTEL && has_entry) {
    run_on_intel_openmp(executor, work, context);
  } else {
    refuse("thread_source is unknown, or has no openmp_entry");
  }
}

}  // namespace dw::platform
