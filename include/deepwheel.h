/* The C interface of the deepwheel library.
 *
 * It is private to the Python binding that ships beside it, which checks DW_ABI_VERSION at load.
 * Only pointers, fixed-width integers and doubles cross it, so every compiler agrees on the layout.
 * Functions may be called from any thread. None throws, prints or ends the process.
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

enum { DW_ABI_VERSION = 2 };

/* After any status but DW_OK, dw_last_error() gives the cause. */
typedef int32_t dw_status;
enum { DW_OK, DW_BAD_ARGUMENT, DW_OUT_OF_MEMORY, DW_FAILED };

enum { DW_FLOAT32, DW_FLOAT16, DW_BFLOAT16 };

enum { DW_ISA_DEFAULT, DW_ISA_SSE2, DW_ISA_AVX2, DW_ISA_AVX512, DW_ISA_NEON };

/* Whose threads do the work. */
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
} dw_info;

DW_API int32_t dw_abi_version(void);
DW_API void dw_describe(dw_info* info);

/* UTF-8, valid until this thread's next call. */
DW_API const char* dw_last_error(void);

/* CUDA. Only a call that names a GPU, and the two that describe, touch the driver. */

typedef struct dw_gpu {
  int32_t capability; /* 86 for 8.6 */
  char name[256];
  char image[16]; /* the device code that it would run; empty if there is none */
} dw_gpu;

/* The device code in this library, such as "sm_60 sm_70 compute_120". */
DW_API const char* dw_cuda_images(void);
DW_API dw_status dw_describe_driver(int32_t* version, int32_t* gpu_count);
DW_API dw_status dw_describe_gpu(int32_t ordinal, dw_gpu* gpu);

/* Optimizers */

enum { DW_ADAM, DW_ADAM_ROLLBACK, DW_ADAGRAD, DW_LION, DW_LAMB };

enum {
  DW_BIAS_CORRECTION = 1, /* Adam, LAMB */
  DW_DECOUPLED_DECAY = 2, /* Adam: AdamW instead of an L2 penalty */
  DW_EPS_INSIDE_ROOT = 4  /* LAMB */
};

/* The settings of one parameter group. A rule ignores those that it has no use for. */
typedef struct dw_options {
  double lr;
  double beta1;
  double beta2;
  double eps;
  double weight_decay;
  double grad_scale; /* multiplies each gradient as it is read */
  double min_trust;
  double max_trust;
  int64_t flags;
} dw_options;

/* One parameter and all that goes with it: dense arrays of `size` values each. */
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

typedef struct dw_step {
  int64_t rule;
  const dw_parameter* parameters;
  int64_t parameter_count;
  const dw_options* groups;
  int64_t group_count;
  float* trust;    /* LAMB: receives one trust ratio for each parameter */
  void* workspace; /* LAMB on a GPU: dw_optimizer_workspace() bytes */
} dw_step;

DW_API int64_t dw_optimizer_workspace(const dw_parameter* parameters, int64_t count);

/* Checks every argument first: after DW_BAD_ARGUMENT nothing has changed.
 * Parameters that share memory are updated one after another. */
DW_API dw_status dw_optimizer_step(const dw_step* step, const dw_executor* executor);

/* Python lists of tensors, with the two functions that read them. The library links to neither
 * Python nor torch: it only calls these. */
typedef struct dw_tensor_lists {
  void* (*get_item)(void* list, intptr_t index); /* PyList_GetItem */
  const void* dlpack_exchange_api;               /* a DLPackExchangeAPI */
  void* params;
  void* grads;
  void* means;   /* null if the rule has none */
  void* squares; /* likewise */
  const int64_t* steps;
  const int64_t* groups;
  int64_t count;
  int64_t gpu; /* as in dw_executor */
} dw_tensor_lists;

/* Fills in `count` parameters, several times faster than Python can. Returns 0, perhaps with a
 * Python exception set, unless all tensors are dense, on that device and fit together. Needs the
 * GIL.
 */
DW_API int32_t dw_read_parameters(const dw_tensor_lists* lists, dw_parameter* parameters);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*,performance-enum-size) */

#endif
