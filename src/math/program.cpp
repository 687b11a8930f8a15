// Lays out a program's buffers.
#include "math/program.h"

#include <map>
#include <utility>

#include "core/sizes.h"

namespace dw {
namespace {

int64_t in_whole_lines(int64_t floats) { return divide_up(floats, 16) * 16; }

}  // namespace

Program::Program(std::vector<Step> steps, int64_t width) : steps_(std::move(steps)), width_(width) {
  std::map<int64_t, const Step*> last_reader;
  for (const Step& step : steps_) {
    last_reader[step.input] = last_reader[step.residual] = &step;
    output_count_ += step.is_output ? 1 : 0;
    cache_count_ += step.kind == StepKind::kAttend ? 1 : 0;
  }

  floats_per_row_ = in_whole_lines(output_count_ * width);
  std::multimap<int64_t, int64_t> unused;  // the starts of buffers that are done with, by width
  const auto allocate = [&](int64_t floats) {
    if (const auto reused = unused.extract(floats)) return reused.mapped();
    return std::exchange(floats_per_row_, floats_per_row_ + in_whole_lines(floats));
  };
  starts_.push_back(allocate(width));
  int64_t outputs = 0;
  for (const Step& step : steps_) {
    starts_.push_back(step.is_output ? width * outputs++ : allocate(step.width));
    for (const int64_t read : {step.input, step.residual}) {
      if (read < 1 || last_reader[read] != &step) continue;
      last_reader[read] = nullptr;
      const Step& writer = steps_[static_cast<size_t>(read - 1)];
      if (!writer.is_output) unused.emplace(writer.width, starts_[static_cast<size_t>(read)]);
    }
  }
}

Rowwise Program::copy_in(const Run& run) const {
  const NormedRows copy{
      .rows = run.rows(), .width = width_, .input = run.input, .output = buffer(run, 0)};
  return copy.as_rowwise();
}

Rowwise Program::copy_out(const Run& run) const {
  const NormedRows copy{.rows = output_count_ * run.rows(),
                        .width = width_,
                        .input = run.buffers,
                        .output = run.outputs};
  return copy.as_rowwise();
}

}  // namespace dw
