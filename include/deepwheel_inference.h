/* The C interface for matmuls, attention and programs. It follows deepwheel.h's conventions. */
#ifndef DEEPWHEEL_INFERENCE_H
#define DEEPWHEEL_INFERENCE_H

/* NOLINTBEGIN(modernize-*,performance-enum-size): this header is C. */
#include "deepwheel.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The formats of weights, besides the types of floats and DW_INT8.
 *   DW_INT4: each code is its value plus 8, and fills a byte from the lowest bit up. A row is
 * padded to a multiple of DW_GROUP_UNIT columns. DW_MINIFLOATS: as in dw_packed, with rows of a
 * multiple of 4. A group may span rows. */
enum { DW_INT4 = DW_BOOL + 1, DW_MINIFLOATS };

/* A group of integers is a whole row, or divides it and is a multiple of this. */
enum { DW_GROUP_UNIT = 32 };

/* The weights of a linear layer. A quantized weight is its code times the scale of its group. */
typedef struct dw_matrix {
  dw_values weights; /* [outputs, inputs]; the type is their format */
  dw_values scales;  /* one for each group */
  dw_values bias;    /* optional: [outputs] */
  int64_t outputs;
  int64_t inputs;
  int64_t group_size;
  int64_t code_stride; /* This and the rest are only for minifloats. */
  int64_t scale_stride;
  int64_t exponent_bits;
  int64_t mantissa_bits;
  int64_t has_zero;
} dw_matrix;

/* A matmul. On a GPU it is meant for few rows.
 *   output[rows, outputs] = input[rows, inputs] * transpose(weights) + bias
 * A CPU rounds each row of the input to 16 bits for int8 weights, and each DW_GROUP_UNIT values to
 * 8 bits for int4 weights. */
typedef struct dw_matmul_job {
  dw_matrix matrix;
  dw_values input;
  dw_values output;
  int64_t rows;
} dw_matmul_job;

DW_API dw_status dw_matmul(const dw_matmul_job* job, const dw_executor* executor);

/* The backward pass of dw_matmul(), for minifloats and few rows:
 *   output[rows, inputs] = input[rows, outputs] * weights */
DW_API dw_status dw_transposed_matmul(const dw_matmul_job* job, const dw_executor* executor);

/* Dequantization of a matrix's weights. */
typedef struct dw_expansion {
  dw_matrix matrix;
  dw_values output; /* [outputs, inputs] */
} dw_expansion;

DW_API dw_status dw_expand_matrix(const dw_expansion* job, const dw_executor* executor);

/* A layer norm or an RMS norm, or DW_IDENTITY for none:
 *   output = function(input) * (gain + gain_offset) + shift */
typedef struct dw_norm {
  int64_t function;
  double eps;
  double gain_offset;
  dw_values gain;
  dw_values shift; /* optional */
} dw_norm;

enum { DW_MAX_HEAD_SIZE = 256 };

/* The order of the heads in a token's input to attention. */
enum {
  DW_QKV_APART,   /* all queries, then all keys, then all values */
  DW_QKV_BY_HEAD, /* each head's query, key and value together */
  DW_QUERIES_ONLY /* cross-attention: the KV cache is read, and nothing is appended */
};

/* The attention heads. Fewer key heads than query heads give grouped-query attention (GQA). */
typedef struct dw_heads {
  int64_t queries;
  int64_t keys; /* divides queries */
  int64_t size;
  double scale;    /* multiplies the scores */
  double soft_cap; /* if not 0, a score becomes soft_cap * tanh(score / soft_cap) */
  int64_t window;  /* if not 0, the most positions that a token attends to */
  int64_t layout;
  int64_t rotates_pairs; /* RoPE turns neighbouring columns, and not the two halves */
  dw_norm query_norm;    /* optional: over each head, before RoPE */
  dw_norm key_norm;
} dw_heads;

/* What a call gives attention besides its input: the cache's length, the mask and RoPE tables. */
typedef struct dw_tokens {
  int64_t batch;
  int64_t count; /* new tokens in each sequence */
  int64_t past;  /* positions that the KV cache holds already */
  int64_t is_causal;
  int64_t cache_type;
  dw_view mask;        /* optional: [batch, queries, count, positions], added or bool */
  int64_t rotary_size; /* RoPE turns this many of a head's first columns; 0 for no RoPE */
  dw_view cos;         /* [batch, 1, count, rotary_size], or half as wide if it turns pairs */
  dw_view sin;
  int64_t old_strides[3]; /* of dw_kv_cache's old_keys and old_values, whose rows are dense */
} dw_tokens;

/* One layer's KV cache. The new keys and values go after the past ones. */
typedef struct dw_kv_cache {
  void* keys; /* [batch, keys, capacity, size] */
  void* values;
  int64_t capacity;
  void* old_keys; /* optional: [batch, keys, past, size], to be copied into the cache first */
  void* old_values;
  int64_t tokens; /* in a dw_run, the index of this layer's dw_tokens */
} dw_kv_cache;

/* Attention of the new tokens to the KV cache, after their keys and values are appended to it. */
typedef struct dw_attention {
  dw_heads heads;
  dw_tokens tokens;
  dw_kv_cache cache;
  dw_values input;  /* [batch, count, heads of all three kinds, size] */
  dw_values output; /* [batch, count, queries, size] */
} dw_attention;

DW_API dw_status dw_attend(const dw_attention* attention, const dw_executor* executor);

/* The kinds of a program's step. With x for norm(input), and each of the rest optional:
 *   DW_MATMUL: activation(x * matrices) * (x * linear) + residual
 *   DW_ATTEND: attention of the input, with the next of the run's KV caches
 *   DW_ROWS:   x + residual */
enum { DW_MATMUL, DW_ATTEND, DW_ROWS };

enum { DW_NO_BUFFER = -1 };

/* One step of a program. Buffer 0 is the program's input, and buffer N + 1 is step N's result. */
typedef struct dw_program_step {
  int64_t kind;
  int64_t input;
  int64_t residual;  /* or DW_NO_BUFFER */
  int64_t is_output; /* its result is the program's next output, and as wide as its input */
  dw_norm norm;
  dw_matrix matrices[3]; /* their outputs lie end to end; one that is absent has none */
  dw_matrix linear;      /* for a gated MLP, beside one matrix of the same shape and format */
  int64_t activation;
  dw_heads heads;
} dw_program_step;

/* A checked list of steps that takes new tokens through a model's layers. It points at the
 * weights, which must stay in place while it is run. */
typedef struct dw_program dw_program;

typedef struct dw_program_source {
  const dw_program_step* steps;
  int64_t step_count;
  int64_t width; /* of the input and of each output */
} dw_program_source;

DW_API dw_status dw_program_create(const dw_program_source* source, dw_program** program);
DW_API void dw_program_destroy(dw_program* program);

/* Gives the size of the workspace that a run of up to `rows` new tokens in all needs. */
DW_API dw_status dw_program_workspace(const dw_program* program, int64_t rows, int64_t* bytes);

/* One run of a program. */
typedef struct dw_run {
  dw_program* program;
  const dw_tokens* tokens; /* all of one batch and count, and no more than the caches */
  int64_t token_count;
  const dw_kv_cache* caches; /* one for each DW_ATTEND step */
  int64_t cache_count;
  dw_values input;   /* [batch, count, width] */
  dw_values outputs; /* [the steps that are outputs, batch, count, width] */
  void* workspace;   /* aligned to 64 bytes */
  int64_t workspace_bytes;
  /* Later runs will bring the same workspace, so a GPU may replay the steps as a CUDA graph. Such
   * runs must come one at a time. */
  int64_t may_replay;
} dw_run;

/* Runs a program. It checks every argument first: after DW_BAD_ARGUMENT nothing has changed. */
DW_API dw_status dw_program_run(const dw_run* run, const dw_executor* executor);

/* The two functions below tell whether a model has changed since its program was made. Like
 * dw_read_parameters(), they need the GIL, and return 0 or 1. */

/* An entry of a Python dict, as it was. With no dict, it is only a container and its size. */
typedef struct dw_entry {
  void* dict;
  void* key;
  void* value;   /* null if it was absent */
  int64_t size;  /* of the value, or -1 */
  int64_t place; /* where get_next() is likely to find it, which is faster than a search */
} dw_entry;

typedef struct dw_entries {
  void* (*get_item)(void* dict, void* key);                               /* PyDict_GetItem */
  int (*get_next)(void* dict, intptr_t* place, void** key, void** value); /* PyDict_Next */
  intptr_t (*get_size)(void* container);                                  /* PyObject_Size */
  const dw_entry* entries;
  int64_t count;
} dw_entries;

/* Returns 1 if each entry still has the very same value, of the same size. */
DW_API int32_t dw_entries_hold(const dw_entries* entries);

/* A Python list of tensors, as in dw_tensor_lists. */
typedef struct dw_tensor_list {
  void* (*get_item)(void* list, intptr_t index);
  const void* dlpack_exchange_api;
  void* tensors;
  int64_t count;
} dw_tensor_list;

/* Where a tensor's values lie, in its first two dimensions. */
typedef struct dw_location {
  uint64_t address;
  int64_t type; /* differs with the element type and the number of dimensions */
  int64_t shape[2];
  int64_t strides[2];
} dw_location;

/* Fills in `count` locations. Returns 0, perhaps with a Python exception set, if it cannot. */
DW_API int32_t dw_locate_tensors(const dw_tensor_list* list, dw_location* locations);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*,performance-enum-size) */

#endif
