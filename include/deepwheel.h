/* The C interface of the deepwheel library.
 *
 * It is private to the Python binding that ships beside it, which checks DW_ABI_VERSION at load.
 * Only pointers, fixed-width integers and doubles cross it, so every compiler agrees on the layout.
 * Functions may be called from any thread. None throws, prints or ends the process.
 * deepwheel_inference.h has the part for matmuls, attention and programs, and deepwheel_io.h that
 * for files and locked memory.
 */
#ifndef DEEPWHEEL_H
#define DEEPWHEEL_H

/* NOLINTBEGIN(modernize-*,performance-enum-size): this header is C. */
#include <stdint.h>

#if !defined(DW_BUILDING)
#define DW_API
#elif defined(_WIN32)
#define DW_API __declspec(dllexport)
#else
#define DW_API __attribute__((visibility("default")))
#endif

#ifdef __cplusplus
extern "C" {
#endif

enum { DW_ABI_VERSION = 12 };

/* After any status but DW_OK, dw_last_error() gives the cause. */
typedef int32_t dw_status;
enum { DW_OK, DW_BAD_ARGUMENT, DW_OUT_OF_MEMORY, DW_FAILED };

/* The element types of arrays. */
enum { DW_FLOAT32, DW_FLOAT16, DW_BFLOAT16, DW_INT8, DW_BOOL };

/* The CPU instruction sets. DW_ISA_DEFAULT picks the widest that this machine has. */
enum { DW_ISA_DEFAULT, DW_ISA_SSE2, DW_ISA_AVX2, DW_ISA_AVX512, DW_ISA_NEON };

/* Added to an instruction set, this turns off its optional extensions, such as VNNI. */
enum { DW_ISA_PLAIN = 16 };

/* The thread pool that runs a CPU call: the library's own, or an OpenMP runtime. */
enum {
  DW_OWN_POOL,
  DW_OPENMP_GNU,  /* the entry is GOMP_parallel */
  DW_OPENMP_INTEL /* the entry is __kmpc_fork_call */
};

enum { DW_CPU = -1 };

/* Where and how a call runs. */
typedef struct dw_executor {
  int32_t isa;
  int32_t threads; /* the most that may be used */
  int32_t thread_source;
  int32_t gpu; /* CUDA's ordinal, or DW_CPU; the fields above are for DW_CPU */
  void* openmp_entry;
  void* stream; /* a CUstream. The call returns once its work is queued there. */
} dw_executor;

typedef struct dw_info {
  int32_t default_isa;
  int32_t usable_isas;     /* bit N is set if instruction set N runs on this machine */
  int64_t optimizer_calls; /* successful calls so far: proof that this library did the work */
  int64_t inference_calls;
  int64_t graph_replays;
  int64_t quantizer_calls;
  int64_t file_transfers;
  int64_t checksum_calls;
} dw_info;

DW_API int32_t dw_abi_version(void);
DW_API void dw_describe(dw_info* info);

/* Returns the message of this thread's last failure: UTF-8, valid until this thread's next call. */
DW_API const char* dw_last_error(void);

/* CUDA. Only a call that names a GPU, and the two dw_describe_* calls here, use the driver. */

typedef struct dw_gpu {
  int32_t capability; /* compute capability: 86 for 8.6 */
  char name[256];
  char image[16]; /* the device code that it would run; empty if there is none */
} dw_gpu;

/* Lists the device code in this library, such as "sm_60 sm_70 compute_120". */
DW_API const char* dw_cuda_images(void);
DW_API dw_status dw_describe_driver(int32_t* version, int32_t* gpu_count);
DW_API dw_status dw_describe_gpu(int32_t ordinal, dw_gpu* gpu);

/* Optimizers */

/* The update rules. */
enum { DW_ADAM, DW_ADAM_ROLLBACK, DW_ADAGRAD, DW_LION, DW_LAMB };

/* The flags of dw_options. */
enum {
  DW_BIAS_CORRECTION = 1, /* Adam, LAMB */
  DW_DECOUPLED_DECAY = 2, /* Adam: AdamW instead of an L2 penalty */
  DW_EPS_INSIDE_ROOT = 4, /* LAMB */
  DW_STOCHASTIC = 8,      /* Adam, Adagrad, Lion: bfloat16 results round stochastically */
  DW_COPY_ONLY = 16       /* on the CPU, for float32 parameters: only `copy` is written */
};

/* The hyperparameters of one parameter group. A rule ignores those that it has no use for. */
typedef struct dw_options {
  double lr;
  double beta1;
  double beta2;
  double eps;
  double weight_decay;
  double grad_scale; /* multiplies each gradient as it is read */
  double min_trust;  /* LAMB: the bounds of the trust ratio */
  double max_trust;
  int64_t flags;
  /* A value's random bits depend on the seed, the step and its position. The group's parameters
   * lie end to end, from `position` on. */
  int64_t seed;
  int64_t position;
} dw_options;

/* Adam's moments in 8 bits: a block has this many bytes, for this many values. */
enum { DW_BLOCK_BYTES = 520, DW_BLOCK_VALUES = 256 };

/* One parameter with its gradient and optimizer state: dense arrays of `size` values each.
 * Adam's state_type may be DW_INT8. `mean` then has the blocks, and `square` is unused. */
typedef struct dw_parameter {
  void* param;
  const void* grad;
  void* mean;   /* first moment; Adagrad has none */
  void* square; /* second moment; Lion has none */
  void* copy;   /* optional: also receives the new parameter */
  int64_t size;
  int64_t step;  /* counts from 1 */
  int32_t group; /* index into the options */
  uint8_t param_type;
  uint8_t grad_type;
  uint8_t state_type;
  uint8_t copy_type;
} dw_parameter;

/* One optimizer step over many parameters. */
typedef struct dw_step {
  int64_t rule;
  const dw_parameter* parameters;
  int64_t parameter_count;
  const dw_options* groups;
  int64_t group_count;
  float* trust;    /* LAMB: receives one trust ratio for each parameter */
  void* workspace; /* LAMB on a GPU: dw_optimizer_workspace() bytes */
} dw_step;

/* Returns the size in bytes of dw_step's workspace for these parameters. */
DW_API int64_t dw_optimizer_workspace(const dw_parameter* parameters, int64_t count);

/* Runs an optimizer step. It checks every argument first: after DW_BAD_ARGUMENT nothing has
 * changed. Parameters that share memory are updated one after another. */
DW_API dw_status dw_optimizer_step(const dw_step* step, const dw_executor* executor);

/* Adam's moments for `size` values, in blocks and in float32. */
typedef struct dw_moments {
  void* blocks;
  float* mean;
  float* square;
  int64_t size;
  int64_t seed; /* for stochastic rounding into blocks; -1 rounds to nearest */
} dw_moments;

/* These convert moments into blocks and back, on the CPU. */
DW_API dw_status dw_pack_moments(const dw_moments* moments, const dw_executor* executor);
DW_API dw_status dw_unpack_moments(const dw_moments* moments, const dw_executor* executor);

/* Hashes memory on the CPU, at its full speed. The result holds only within this process. */
DW_API dw_status dw_fingerprint(const void* data, int64_t bytes, const dw_executor* executor,
                                int64_t* hash);

/* The functions of torch's stable C interface that tell of a storage. Each returns 0 on success. */
typedef struct dw_storage_api {
  int32_t (*open)(void* object, void** tensor);     /* torch_tensor_from_pyobject */
  int32_t (*bytes)(void* tensor, int64_t* bytes);   /* aoti_torch_get_storage_size */
  int32_t (*offset)(void* tensor, int64_t* values); /* aoti_torch_get_storage_offset */
  int32_t (*close)(void* tensor);                   /* aoti_torch_delete_tensor_object */
} dw_storage_api;

/* Python lists of tensors, with the functions that read them. The library links to neither
 * Python nor torch: it only calls these. */
typedef struct dw_tensor_lists {
  void* (*get_item)(void* list, intptr_t index); /* PyList_GetItem */
  const void* dlpack_exchange_api;               /* a DLPackExchangeAPI */
  dw_storage_api storages;                       /* all null if the caller checks the storages */
  void* params;
  void* grads;
  void* means;   /* null if the rule has none */
  void* squares; /* likewise */
  const int64_t* steps;
  const int64_t* groups;
  int64_t count;
  int64_t gpu; /* as in dw_executor */
} dw_tensor_lists;

/* Fills in `count` parameters from the lists, several times faster than Python can. Needs the GIL.
 * Returns 0, perhaps with a Python exception set, unless all tensors are dense, are on that device,
 * lie within their storages and fit together. */
DW_API int32_t dw_read_parameters(const dw_tensor_lists* lists, dw_parameter* parameters);

/* Rows. Arithmetic is in float32, whatever the types in memory. */

/* A dense array. Null data stands for one that is absent. */
typedef struct dw_values {
  void* data;
  int64_t type;
} dw_values;

/* A gradient, and the sum of a step's gradients that it goes into. */
typedef struct dw_gradient_sum {
  dw_values sum;
  dw_values grad; /* If it is absent, the sum is only measured. */
  int64_t size;
  int64_t adds; /* If 0, the gradient replaces the sum. */
} dw_gradient_sum;

/* Updates the sum on the CPU. `squares` receives its sum of squares, which is not finite if one of
 * its values is not. */
DW_API dw_status dw_add_gradient(const dw_gradient_sum* job, const dw_executor* executor,
                                 double* squares);

/* A tensor of four dimensions, whose shape the call gives. Strides count values; 0 broadcasts. */
typedef struct dw_view {
  dw_values values;
  int64_t strides[4];
} dw_view;

/* The functions of a row: activations, norms and softmax. */
enum {
  DW_IDENTITY,
  DW_GELU_TANH,
  DW_GELU,
  DW_RELU,
  DW_SILU,
  DW_LAYER_NORM, /* this and the rest depend on the whole row */
  DW_RMS_NORM,
  DW_SOFTMAX
};

/* The roles of a term: its place in dw_rowwise's formula. */
enum { DW_INPUT, DW_GAIN, DW_SHIFT, DW_SHIFT_GAIN };

/* One operand of dw_rowwise: a view times a factor. */
typedef struct dw_term {
  dw_view view; /* the last stride is 0 or 1, or on a GPU 2 */
  double factor;
  int64_t role;
} dw_term;

enum { DW_MAX_TERMS = 6 };

/* Dropout. Its mask depends only on the seed, the row's number and the column. */
typedef struct dw_dropout {
  double ratio;
  int64_t seed;
} dw_dropout;

/* A fused row-wise operation, along the last dimension:
 *   output = dropout(function(input)) * (gain + gain_offset) + shift * shift_gain
 * Each of the four operands is the sum of the terms with that role. The input needs a term, and the
 * others are left out if they have none.
 * An output may be the very same view as a term, but may overlap none in any other way. */
typedef struct dw_rowwise {
  int64_t shape[4];
  int64_t function;
  double eps;
  double gain_offset;
  dw_view output;
  dw_view input_sum; /* optional: receives the input */
  const dw_term* terms;
  int64_t term_count;
  dw_dropout dropout;
} dw_rowwise;

DW_API dw_status dw_map_rows(const dw_rowwise* rowwise, const dw_executor* executor);

/* The backward pass of y = dropout(function(input + bias)): it turns y's gradient into the input's.
 * A layer norm's result is multiplied by `gain`. Arrays are dense, and [rows, width] unless they
 * say otherwise. */
typedef struct dw_backward {
  int64_t rows;
  int64_t width;
  int64_t rows_per_task;
  int64_t function; /* DW_IDENTITY, DW_GELU_TANH, DW_LAYER_NORM or DW_SOFTMAX */
  double eps;
  dw_dropout dropout;
  int64_t type;
  void* gradient;
  void* input;   /* not for DW_IDENTITY. DW_SOFTMAX takes its result, and nothing optional. */
  void* bias;    /* optional: [width] */
  void* gain;    /* for DW_LAYER_NORM: [width] */
  void* carried; /* optional: added to the output */
  void* output;  /* may be `gradient` */
  /* Optional, float32: each task's partial sum of the bias's gradient, [tasks, width]. For a norm
   * it is [tasks, 2, width]: the gradients of its shift and its gain. */
  void* sums;
} dw_backward;

DW_API dw_status dw_backward_rows(const dw_backward* backward, const dw_executor* executor);

/* Quantizers. A seed that is negative rounds to the nearest, and any other stochastically.
 * A group with an infinity or a NaN comes back as all NaN. No output may overlap an input. */

/* An array of packed minifloats (FP4, FP6, FP8 or FP12), in groups that each have a float32 scale.
 * Codes fill bytes from the lowest bit up.
 * Addresses and strides are multiples of 4 bytes, or of 2 for 6-bit codes. The dw_values that go
 * with them are aligned to four values. */
typedef struct dw_packed {
  void* codes;
  void* scales;
  int64_t code_stride; /* in bytes, from one group to the next */
  int64_t scale_stride;
  int64_t groups;
  int64_t group_size; /* a multiple of 8 */
  int64_t exponent_bits;
  int64_t mantissa_bits;
  int64_t has_zero; /* an exponent of 0 means zero or a subnormal number */
} dw_packed;

/* Quantization of floats to packed minifloats. */
typedef struct dw_packing {
  dw_values input;
  dw_packed output;
  int64_t seed;
} dw_packing;

DW_API dw_status dw_pack(const dw_packing* packing, const dw_executor* executor);

/* Dequantization of packed minifloats. It takes the input as rows of `width` values, and gathers
 * those that `indexes` names. An index out of range gives a row of NaN. */
typedef struct dw_unpacking {
  dw_packed input;
  dw_values output;
  const int64_t* indexes; /* null for the first row alone */
  int64_t rows;
  int64_t width; /* a multiple of 4 */
} dw_unpacking;

DW_API dw_status dw_unpack(const dw_unpacking* unpacking, const dw_executor* executor);

/* The flags of dw_integers. */
enum { DW_ASYMMETRIC = 1, DW_UNSIGNED = 2 };
enum { DW_MAX_ROUNDED_BITS = 22 };

/* An array of int4 or int8 codes, in groups. A value is its code times its group's step (the
 * scale), plus the group's origin if it is asymmetric. */
typedef struct dw_integers {
  void* codes;       /* of 4 or 8 bits; the first of a pair is the high nibble */
  float* parameters; /* [groups, 1 or 2] */
  int64_t groups;
  int64_t group_size;
  int64_t bits;
  int64_t flags;
} dw_integers;

/* Quantization of floats to integer codes. With null codes it is fake quantization: it rounds the
 * values in place, to any number of bits up to DW_MAX_ROUNDED_BITS. */
typedef struct dw_quantizing {
  dw_values values;
  dw_integers output;
  int64_t seed;
} dw_quantizing;

DW_API dw_status dw_quantize(const dw_quantizing* quantizing, const dw_executor* executor);

/* Dequantization of integer codes. The output is the sum of the input's equal parts. */
typedef struct dw_dequantizing {
  dw_integers input;
  int64_t parts;
  dw_values output;
} dw_dequantizing;

DW_API dw_status dw_dequantize(const dw_dequantizing* dequantizing, const dw_executor* executor);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*,performance-enum-size) */

#endif
