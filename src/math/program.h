// A program: the steps that take new tokens through a model's layers, on either back end.
// Only the host runs this code.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "math/attention.h"
#include "math/matmul.h"
#include "math/rowwise.h"

namespace dw {

// Numbered as in deepwheel.h.
enum class StepKind : uint8_t { kMatmul, kAttend, kRows };

constexpr int64_t kNoBuffer = -1;

// A step: dw_program_step, checked.
struct Step {
  StepKind kind;
  int64_t input;
  int64_t residual;
  bool is_output;
  int64_t width;  // of its result
  Matmul matmul;  // less its rows and buffers. A step of rows has only the norm.
  Heads heads;
};

// One run of a program: dw_run, checked.
struct Run {
  std::span<const Tokens> tokens;
  std::span<const KvCache> caches;
  Values input;
  Values outputs;
  Values buffers;  // float32, and aligned to 64 bytes

  [[nodiscard]] int64_t rows() const { return tokens[0].rows(); }
};

class Program {
 public:
  // Lays out the buffers. The outputs come first, and the others share memory where they can.
  Program(std::vector<Step> steps, int64_t width);

  [[nodiscard]] const std::vector<Step>& steps() const { return steps_; }
  [[nodiscard]] int64_t cache_count() const { return cache_count_; }

  // Returns the floats that the buffers take for each row. It is a multiple of 16.
  [[nodiscard]] int64_t floats_per_row() const { return floats_per_row_; }

  // The copies before and after the steps. They keep the caller's addresses and types out of the
  // steps, so that one CUDA graph serves every run of a size.
  [[nodiscard]] Rowwise copy_in(const Run& run) const;
  [[nodiscard]] Rowwise copy_out(const Run& run) const;

  // Runs the steps on a back end, which has matmul(job), attend(job, the number of its cache) and
  // map_rows(job).
  template <class BackEnd>
  void run_steps(BackEnd& back_end, const Run& run) const {
    size_t cache = 0;
    int64_t result = 0;
    for (const Step& step : steps_) {
      const Values input = buffer(run, step.input);
      const Values residual = buffer(run, step.residual);
      const Values output = buffer(run, ++result);
      if (step.kind == StepKind::kMatmul) {
        Matmul job = step.matmul;
        job.rows = run.rows();
        job.input = input;
        job.residual = residual;
        job.output = output;
        job.for_each_format([&](const Matmul& part) { back_end.matmul(part); });
      } else if (step.kind == StepKind::kAttend) {
        back_end.attend({.heads = step.heads, .input = input, .output = output}, cache++);
      } else {
        const NormedRows job{.rows = run.rows(),
                             .width = step.width,
                             .input = input,
                             .norm = step.matmul.norm,
                             .residual = residual,
                             .output = output};
        back_end.map_rows(job.as_rowwise());
      }
    }
  }

 private:
  [[nodiscard]] Values buffer(const Run& run, int64_t number) const {
    if (number == kNoBuffer) return {};
    return run.buffers.from(starts_[static_cast<size_t>(number)] * run.rows());
  }

  std::vector<Step> steps_;
  std::vector<int64_t> starts_;  // of each buffer, in floats for each row
  int64_t width_;
  int64_t output_count_ = 0;
  int64_t cache_count_ = 0;
  int64_t floats_per_row_ = 0;
};

}  // namespace dw
