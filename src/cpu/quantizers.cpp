// Spreads the quantizers over threads. No result depends on the split.
#include "cpu/quantizers.h"

#include "core/sizes.h"
#include "cpu/kernels/quantizers.h"
#include "platform/memory.h"
#include "platform/threads.h"

namespace dw::cpu {
namespace {

constexpr int64_t kGrainValues = 16384;

// Runs a kernel in parallel over `count` items of `values_each` values.
template <class Job, class Kernel>
void share(const Job& job, Kernel kernel, int64_t count, int64_t values_each,
           const dw_executor& executor) {
  platform::parallel_ranges(executor, count, divide_up(kGrainValues, values_each),
                            [&](int64_t first, int64_t last) { kernel(job, first, last); });
}

}  // namespace

void run(const Packing& job, const dw_executor& executor) {
  const auto kernel = with_isa(executor, [](auto isa) { return &pack_groups<isa.value>; });
  platform::prefer_huge_pages(job.output.codes, job.output.groups * job.output.code_stride);
  share(job, kernel, job.output.groups, job.output.group_size, executor);
}

void run(const Unpacking& job, const dw_executor& executor) {
  const auto kernel = with_isa(executor, [](auto isa) { return &unpack_values<isa.value>; });
  platform::prefer_huge_pages(job.output.data, job.rows * job.width * bytes_of(job.output.type));
  share(job, kernel, job.rows * job.width, 1, executor);
}

void run(const Quantizing& job, const dw_executor& executor) {
  const auto kernel = with_isa(executor, [](auto isa) { return &quantize_groups<isa.value>; });
  const IntegerGroups& output = job.output;
  if (!job.is_in_place()) {
    platform::prefer_huge_pages(output.codes, output.groups * output.group_size * output.bits / 8);
  }
  share(job, kernel, output.groups, output.group_size, executor);
}

void run(const Dequantizing& job, const dw_executor& executor) {
  const auto kernel = with_isa(executor, [](auto isa) { return &dequantize_groups<isa.value>; });
  const int64_t size = job.groups() * job.input.group_size;
  platform::prefer_huge_pages(job.output.data, size * bytes_of(job.output.type));
  share(job, kernel, job.groups(), job.input.group_size, executor);
}

}  // namespace dw::cpu
