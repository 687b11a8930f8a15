/* The C interface for files, checksums and locked memory. It follows deepwheel.h's conventions. */
#ifndef DEEPWHEEL_IO_H
#define DEEPWHEEL_IO_H

/* NOLINTBEGIN(modernize-*,performance-enum-size): this header is C. */
#include "deepwheel.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct dw_file_settings {
  int64_t block_size;  /* of one request to the system; rounded up to what direct I/O needs */
  int64_t queue_depth; /* requests in flight on each thread */
  int64_t threads;
} dw_file_settings;

/* A file engine runs transfers on its own threads. They do not survive a fork, so a child must
 * neither use nor destroy its parent's engine. */
typedef struct dw_file_engine dw_file_engine;

DW_API dw_status dw_create_file_engine(const dw_file_settings* settings, dw_file_engine** engine);

/* Waits for the transfers, then frees the engine. */
DW_API void dw_destroy_file_engine(dw_file_engine* engine);

enum { DW_NOT_STARTED, DW_MOVED, DW_NOT_OPENED, DW_NOT_MOVED, DW_FILE_TOO_SHORT };

typedef struct dw_outcome {
  int32_t state;
  int32_t error;     /* errno or GetLastError(), for DW_NOT_OPENED and DW_NOT_MOVED */
  int64_t file_size; /* for DW_FILE_TOO_SHORT */
} dw_outcome;

typedef struct dw_transfer {
  const void* path; /* in the system's own form: bytes, or UTF-16 on Windows */
  int64_t handle;   /* a descriptor or a HANDLE if `path` is null, and otherwise -1 */
  void* memory;
  int64_t bytes;
  int64_t offset;
  int64_t is_write;
  dw_outcome outcome;
} dw_transfer;

/* Queues a transfer. The engine owns it, and all that it points to, until dw_await_transfers()
 * returns 1. The result is as if transfers ran one after another. */
DW_API dw_status dw_start_transfer(dw_file_engine* engine, dw_transfer* transfer);

/* Returns 1 if every transfer has its outcome, and 0 if the time ran out. */
DW_API int32_t dw_await_transfers(dw_file_engine* engine, int32_t milliseconds);

typedef struct dw_crc32_job {
  const void* source;
  void* destination; /* receives a copy, unless it is null. It must not overlap `source`. */
  int64_t bytes;
  int64_t crc;          /* of the bytes before these, or 0 */
  int64_t is_streaming; /* asks for stores that bypass the processor's caches */
} dw_crc32_job;

/* Computes zlib's CRC-32 on the calling thread. */
DW_API dw_status dw_crc32(const dw_crc32_job* job, const dw_executor* executor, uint32_t* crc);

/* Returns 1 if the processor has instructions for dw_crc32(), which otherwise uses tables. */
DW_API int32_t dw_has_fast_crc32(void);

typedef struct dw_pages {
  void* start;
  int64_t bytes;
} dw_pages;

/* Allocates `bytes` and sets `start`. The functions below take only pages from this one. */
DW_API dw_status dw_allocate_pages(dw_pages* pages);
DW_API void dw_free_pages(const dw_pages* pages);

/* Locks the pages in RAM. Returns errno or GetLastError(), or 0. */
DW_API int32_t dw_lock_pages(const dw_pages* pages);
DW_API void dw_unlock_pages(const dw_pages* pages);

/* Registers the pages with the CUDA driver, which locks them. Unregistering waits for that GPU. */
DW_API dw_status dw_register_pages(const dw_pages* pages, int32_t gpu);
DW_API dw_status dw_unregister_pages(const dw_pages* pages, int32_t gpu);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*,performance-enum-size) */

#endif
