// Argument checks for a decoder layer and its parts. Each turns a C struct or value into its
// checked form, or throws.
#pragma once

#include "deepwheel.h"
#include "math/decoder.h"

namespace dw {

float checked_eps(double eps);
Matrix required_matrix(const char* name, const dw_matrix& given, int64_t inputs);
Heads checked_heads(const dw_heads& given);
Tokens checked_tokens(const dw_tokens& given);
KvCache checked_kv_cache(const dw_kv_cache& given, const Heads& heads, const Tokens& tokens);
Layer checked_layer(const dw_layer& given);

}  // namespace dw
