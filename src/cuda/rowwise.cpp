// Chooses the kernel and the grid for a row-wise operation or its backward pass.
#include "cuda/rowwise.h"

#include <algorithm>
#include <array>
#include <bit>
#include <span>

#include "core/sizes.h"

namespace dw::cuda {
namespace {

constexpr std::array kHeldRowKernels{"map_held_rows_1", "map_held_rows_2", "map_held_rows_3",
                                     "map_held_rows_4"};

// The vectorized kernels count values in 32 bits, and go a little past the end.
constexpr int64_t kMaxWidth = int64_t{1} << 30;
constexpr int64_t kMaxOctets = int64_t{1} << 30;

// Until a GPU is full, more threads shorten the wait. After that, fewer have less overhead.
constexpr int64_t kThreadsToFillAGpu = int64_t{1} << 17;

// The columns that one block takes in an element-wise backward pass. Narrow tiles let a few tasks
// fill a GPU, and so leave few partial sums.
constexpr int64_t kTileWidth = 128;

bool has_whole_octets(int64_t rows, int64_t width) {
  return rows > 0 && width > 0 && width % kOctet == 0 && width <= kMaxWidth &&
         rows * width / kOctet <= kMaxOctets;
}

// Returns the smallest team that holds a row, as a power of two.
int32_t team_size_log2(int64_t width, int64_t octets_per_thread) {
  const auto threads = static_cast<uint64_t>(divide_up(width, octets_per_thread * kOctet));
  return std::countr_zero(std::bit_ceil(threads));
}

std::span<const Term> terms_of(const Rowwise& job) {
  return {job.terms, static_cast<size_t>(job.term_count)};
}

// Whether an AlignedView can stand for the rows of this view.
bool has_aligned_rows(const View& view, RowIndex shape) {
  constexpr int64_t kMaxSpan = (int64_t{1} << 30) * kAccessBytes;  // Three add up within 32 bits.
  const auto fits = [&](int64_t stride, int64_t size) {
    const int64_t bytes = stride * bytes_of(view.values.type);
    return size == 1 || (bytes % kAccessBytes == 0 && bytes <= kMaxSpan / size);
  };
  return starts_an_octet(view.values.data) && fits(view.strides.outer, shape.outer) &&
         fits(view.strides.middle, shape.middle) && fits(view.strides.inner, shape.inner);
}

// Whether two views are the even and the odd columns of the same aligned rows.
bool are_interleaved(const View& even, const View& odd, RowIndex shape) {
  return even.column_stride == 2 && odd.column_stride == 2 && has_aligned_rows(even, shape) &&
         even.values.type == odd.values.type && even.values.from(1).data == odd.values.data &&
         even.strides.outer == odd.strides.outer && even.strides.middle == odd.strides.middle &&
         even.strides.inner == odd.strides.inner;
}

bool is_vectorizable(const Rowwise& job) {
  const auto fits = [&](const Term& term) {
    const View& view = term.view;
    // The kernels store the input's sum before they read the other roles.
    if (term.role != Role::kInput && view.values.data == job.input_sum.values.data) return false;
    if (view.column_stride == 1) return has_aligned_rows(view, job.shape);
    return !needs_whole_row(job.function) &&
           std::ranges::any_of(terms_of(job), [&](const Term& other) {
             return are_interleaved(view, other.view, job.shape) ||
                    are_interleaved(other.view, view, job.shape);
           });
  };
  return has_whole_octets(job.rows(), job.width) && has_aligned_rows(job.output, job.shape) &&
         (!job.input_sum || has_aligned_rows(job.input_sum, job.shape)) &&
         std::ranges::all_of(terms_of(job), fits);
}

AlignedView aligned(const View& view) {
  const auto accesses = [&](int64_t stride) {
    return static_cast<uint32_t>(stride * bytes_of(view.values.type) / kAccessBytes);
  };
  return {.data = view.values.data,
          .outer = accesses(view.strides.outer),
          .middle = accesses(view.strides.middle),
          .inner = accesses(view.strides.inner),
          .type = view.values.type,
          .is_alternate = view.column_stride == 2};
}

RowwiseLaunch aligned(const Rowwise& job) {
  RowwiseLaunch launch{
      .job = job, .output = aligned(job.output), .input_sum = aligned(job.input_sum)};
  int32_t count = 0;
  for (int role = 0; role < kRoles; ++role) {
    for (const Term& term : terms_of(job)) {
      if (term.role != static_cast<Role>(role)) continue;
      launch.terms[count++] = {.view = aligned(term.view), .factor = term.factor};
    }
    launch.first_term[role + 1] = count;
  }
  return launch;
}

bool is_vectorizable(const Backward& call) {
  const std::array arrays{call.gradient, call.input,   call.bias,
                          call.gain,     call.carried, call.output};
  const bool can_hold = call.width <= int64_t{kThreads} * kBackwardOctets * kOctet;
  return has_whole_octets(call.rows, call.width) && std::ranges::all_of(arrays, starts_an_octet) &&
         (can_hold || !needs_whole_row(call.function));
}

}  // namespace

std::optional<RowwisePlan> vectorized(const Rowwise& job) {
  if (!is_vectorizable(job)) return std::nullopt;
  RowwiseLaunch launch = aligned(job);
  const int64_t all_octets = job.rows() * job.width / kOctet;
  if (!needs_whole_row(job.function)) {
    return RowwisePlan{.kernel = "map_octets",
                       .blocks = as_grid(divide_up(all_octets, kThreads)),
                       .arguments = launch};
  }
  const int64_t octets = std::max<int64_t>(all_octets <= kThreadsToFillAGpu ? 1 : 2,
                                           divide_up(job.width, int64_t{kThreads} * kOctet));
  if (octets > std::ssize(kHeldRowKernels)) return std::nullopt;
  launch.team_size_log2 = team_size_log2(job.width, octets);
  return RowwisePlan{.kernel = kHeldRowKernels.at(static_cast<size_t>(octets - 1)),
                     .blocks = as_grid(divide_up(job.rows(), kThreads >> launch.team_size_log2)),
                     .arguments = launch};
}

void map_rows(const Rowwise& job, const dw_executor& executor) {
  const Launcher gpu(executor.gpu, executor.stream);
  launch_map_rows(gpu, job);
}

void backward_rows(const Backward& call, const dw_executor& executor) {
  const Launcher gpu(executor.gpu, executor.stream);
  if (!is_vectorizable(call)) {
    gpu.launch("backward_rows", as_grid(call.tasks()), call);
    return;
  }
  const bool is_held = needs_whole_row(call.function);
  const int64_t octets = is_held ? kBackwardOctets : 1;
  const int64_t tile = is_held ? call.width : std::min<int64_t>(call.width, kTileWidth);
  BackwardLaunch launch{.call = call,
                        .team_size_log2 = team_size_log2(tile, octets),
                        .tiles = static_cast<int32_t>(divide_up(call.width, tile))};
  // Tasks matter only to the sums, so without those each team takes one row.
  if (call.sums == nullptr) launch.call.rows_per_task = kThreads >> launch.team_size_log2;
  gpu.launch(is_held ? "backward_held_rows" : "backward_octets",
             as_grid(launch.call.tasks() * launch.tiles), launch);
}

}  // namespace dw::cuda
