/* The state and functions that the doubles share. One global lock guards all of the state. */
#pragma once

#include "tests/doubles/controls.h"

#include <stdint.h>

enum { MAX_GPUS = 16, MAX_THREADS = 1024 };

int take_lock(void);
void drop_lock(const int *held);
#define HOLD_LOCK const int held __attribute__((cleanup(drop_lock), unused)) = take_lock()
/* Sleeps with the lock released, so that other threads can run. The caller holds the lock. */
void pause_unlocked(unsigned microseconds);

__attribute__((noreturn, format(printf, 1, 2))) void violation(const char *format, ...);

/* Returns the error that every CUDA call gets at this moment, or cudaSuccess. */
cudaError_t begin_cuda_call(void);
#define CUDA_CALL                                                                                  \
  HOLD_LOCK;                                                                                       \
  const cudaError_t call_error = begin_cuda_call();                                                \
  if (call_error != cudaSuccess) return call_error

/* Returns `code`, and keeps it for cudaGetLastError. */
cudaError_t raise_error(cudaError_t code);
bool gpu_has_sticky_error(void);
/* Decrements a counter of `faults`, and returns whether it has just reached zero. Calls from
 * Halay's watchdog thread do not count. */
bool counts_down(size_t *counter);
bool is_watchdog(void);
bool may_invalidate_capture(void);
int cuCtxGetCurrent(void **context);
int getenv_int(const char *variable, int fallback);

int current_gpu(void);
int physical_gpu(int visible);

/* ---- Memory. */

/* Reports a violation unless the bytes lie in one live allocation on a GPU. */
void require_gpu_memory(const char *user, const void *memory, size_t bytes);
/* Makes GPU memory accessible until the lock is released. */
void open_gpu_memory(void);
void close_gpu_memory(void);

typedef struct word_history {
  uint32_t write, reads[2];
} word_history;

/* Returns NULL unless the address is in GPU memory. */
word_history *history_of(const void *memory);
/* Notes an access by the running work, and checks it for races with other streams. */
void note_access(const void *memory, size_t bytes, bool is_write);

/* ---- Events in a running kernel, from which races between its blocks are detected. */

void note_kernel_start(void);
void note_block_start(void);
void note_barrier(void);
void note_fence(void);
void note_atomic(const unsigned *counter);
/* Also calls note_access. */
void note_table_access(const void *memory, size_t bytes, bool is_write);

/* ---- Streams. */

/* Returns false if the work must wait for another rank. The function is then called again later. */
typedef bool (*work_function)(void *argument);

typedef struct work_id {
  int stream;
  uint64_t position;
} work_id;

/* The argument is copied. The stream must be on `gpu`. */
work_id enqueue(const char *name, cudaStream_t handle, int gpu, work_function run,
                const void *argument, size_t bytes);
/* Runs the work and its dependencies, as far as other ranks allow. Returns whether it is done. */
bool advance(work_id work);
bool is_done(work_id work);
/* Whether work queued on the stream now would wait for `work`. */
bool follows(cudaStream_t handle, work_id work);
/* A stream is claimed while an NCCL call on it is in progress. Any other use is then a
 * violation. */
void claim_stream(cudaStream_t handle, bool is_claimed);
void finish_all_streams(void);

extern work_id running_work;
extern const char *running_work_name;
/* Whether the running work is `earlier`, or follows it through a stream, event or host wait. */
bool running_work_follows(work_id earlier);

/* The work that NCCL queued most recently, on any communicator. */
extern work_id latest_nccl_work;
