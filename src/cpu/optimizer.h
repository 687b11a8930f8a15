// The CPU back end for optimizer steps.
#pragma once

#include <span>

#include "deepwheel.h"
#include "math/lamb.h"
#include "math/update.h"
#include "math/values.h"

namespace dw::cpu {

// Runs an optimizer step. It is defined for Adam, AdamRollback, Adagrad and Lion.
template <class Rule>
void update(std::span<const Update<Rule>> updates, const dw_executor& executor);

// Runs a LAMB step. `trust` receives each tensor's trust ratio.
void update(std::span<const Update<Lamb>> updates, float* trust, const dw_executor& executor);

// Adam's moments in both their forms: dw_moments, checked.
struct Moments {
  MomentBlock* blocks;
  char* mean;  // float32
  char* square;
  int64_t size;
  Rounding rounding;
};

void pack(const Moments& moments, const dw_executor& executor);
void unpack(const Moments& moments, const dw_executor& executor);

// dw_gradient_sum, checked.
struct GradientSum {
  Values sum;
  Values grad;
  int64_t size;
  bool adds;
};

// Returns the sum of squares of the new sum.
double add_gradient(const GradientSum& job, const dw_executor& executor);

}  // namespace dw::cpu
