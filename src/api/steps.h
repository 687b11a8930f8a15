// Argument checks for a program's steps and their parts. Each turns a C struct or value into its
// checked form, or throws.
#pragma once

#include <vector>

#include "deepwheel_inference.h"
#include "math/program.h"

namespace dw {

float checked_eps(double eps);
Heads checked_heads(const dw_heads& given);
Tokens checked_tokens(const dw_tokens& given);
KvCache checked_kv_cache(const dw_kv_cache& given, const Heads& heads, const Tokens& tokens);
std::vector<Step> checked_steps(const dw_program_source& source);

}  // namespace dw
