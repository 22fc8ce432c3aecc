/* caulk: a CUDA memory pool that does not fragment, and names the line that leaks.
 *
 * Link with -lcaulk. The CUDA driver is loaded at the first allocation, and blocks belong to their
 * device's primary context. Every function may be called from any thread.
 */
#ifndef CAULK_H
#define CAULK_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The type behind CUstream and cudaStream_t. NULL is the default stream. */
struct CUstream_st;

/* Returns a block aligned to 512 bytes, for use on `stream`. Zero bytes give NULL.
 * A failure throws c10::OutOfMemoryError or c10::Error where PyTorch is loaded. Elsewhere it prints
 * the cause and returns NULL. */
void* caulk_malloc(size_t size, int device, struct CUstream_st* stream);

/* Frees a block without waiting. Work already queued on its own stream may still use it.
 * Pass what was passed to caulk_malloc, or a size of 0 if that is not known. NULL is ignored. A free that
 * matches no live block prints the cause and does nothing. */
void caulk_free(void* block, size_t size, int device, struct CUstream_st* stream);

/* Says that `stream` also uses the block that holds `address`. The block is not reused until the work
 * that `stream` has at the free is done, so the stream must outlive the block. */
void caulk_record_stream(void* address, struct CUstream_st* stream);

/* Waits for freed blocks to fall out of use, and gives all idle memory back to the driver. */
void caulk_empty_cache(void);

/* Ends an epoch: prints what leaks or grows on stderr, and appends a record to the report.
 * In a Python job that caulk reports on, it is the same as caulk.epoch(). A thread that is not
 * Python's does not wait for the GIL: its epoch ends within about a second. */
void caulk_epoch(void);

/* Later releases add fields at the end only. */
typedef struct caulk_stats {
  uint64_t size; /* Set to sizeof(caulk_stats) before the call. After it, the bytes filled in. */
  uint64_t live_bytes;
  uint64_t peak_live_bytes;
  uint64_t reserved_bytes; /* Held from the driver, with or without a block in them. */
  uint64_t peak_reserved_bytes;
  uint64_t live_blocks;
  uint64_t allocations;
  uint64_t out_of_memory; /* Allocations that failed for lack of memory. */
} caulk_stats;

/* Returns 0, or prints the cause and returns -1. */
int caulk_get_stats(int device, caulk_stats* stats);

#ifdef __cplusplus
}
#endif

#endif
