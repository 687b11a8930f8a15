// The CPU back end for row-wise operations, attention and programs.
#pragma once

#include "deepwheel.h"
#include "math/backward.h"
#include "math/program.h"

namespace dw::cpu {

void map_rows(const Rowwise& rowwise, const dw_executor& executor);
void backward_rows(const Backward& call, const dw_executor& executor);
void attend(const Attention& attention, const Tokens& tokens, const KvCache& cache,
            const dw_executor& executor);

// Returns the floats of scratch memory that run_program() needs for each row.
int64_t scratch_per_row(const Program& program);

// Runs a program in one parallel region, and allocates nothing.
void run_program(const Program& program, const Run& run, float* scratch,
                 const dw_executor& executor);

}  // namespace dw::cpu
