/* What the doubles share among themselves. One lock guards all of it. */
#ifndef HALAY_TESTS_DOUBLES_INTERNAL_H
#define HALAY_TESTS_DOUBLES_INTERNAL_H

#include "tests/doubles/controls.h"

#include <stdint.h>

enum { MAX_GPUS = 16, MAX_THREADS = 1024 };

int take_lock(void);
void drop_lock(const int *held);
#define HOLD_LOCK const int held __attribute__((cleanup(drop_lock), unused)) = take_lock()
/* Lets the other threads run. The lock is held once. */
void pause_unlocked(unsigned microseconds);

__attribute__((noreturn, format(printf, 1, 2))) void violation(const char *format, ...);

/* The error that any call gets now, if there is one. */
cudaError_t begin_cuda_call(void);
#define CUDA_CALL                                                                                  \
  HOLD_LOCK;                                                                                       \
  const cudaError_t call_error = begin_cuda_call();                                                \
  if (call_error != cudaSuccess) return call_error

/* Returns `code`, which cudaGetLastError then gives. */
cudaError_t raise_error(cudaError_t code);
bool gpu_has_sticky_error(void);
/* Whether this call takes a counter of `faults` to zero. The watchdog's calls do not count. */
bool counts_down(size_t *counter);
bool is_watchdog(void);
bool may_invalidate_capture(void);
int cuCtxGetCurrent(void **context);
int getenv_int(const char *variable, int fallback);

int current_gpu(void);
int physical_gpu(int visible);

/* ---- Memory. */

/* The bytes must lie in one live allocation on a GPU. */
void require_gpu_memory(const char *user, const void *memory, size_t bytes);
/* GPU memory can be touched from now until the lock is dropped. */
void open_gpu_memory(void);
void close_gpu_memory(void);

typedef struct word_history {
  uint32_t write, reads[2];
} word_history;

/* NULL unless this is GPU memory. */
word_history *history_of(const void *memory);
/* By the work that is running. */
void note_access(const void *memory, size_t bytes, bool is_write);

/* ---- What a kernel's running thread does, for the check of races between its blocks. */

void note_kernel_start(void);
void note_block_start(void);
void note_barrier(void);
void note_fence(void);
void note_atomic(const unsigned *counter);
/* Includes note_access. */
void note_table_access(const void *memory, size_t bytes, bool is_write);

/* ---- Streams. */

/* Returns false if it must wait for another rank, and is then called again. */
typedef bool (*work_function)(void *argument);

typedef struct work_id {
  int stream;
  uint64_t position;
} work_id;

/* The argument is copied. The stream must be on `gpu`. */
work_id enqueue(const char *name, cudaStream_t handle, int gpu, work_function run,
                const void *argument, size_t bytes);
/* Runs as much as that work needs and can. Returns whether it is done. */
bool advance(work_id work);
bool is_done(work_id work);
/* Whether new work on the stream would wait for this. */
bool follows(cudaStream_t handle, work_id work);
/* While NCCL has a call in progress, nothing else may use its stream. */
void claim_stream(cudaStream_t handle, bool is_claimed);
void finish_all_streams(void);

extern work_id running_work;
extern const char *running_work_name;
/* Whether streams, events or the host's waits put the running work after this, or it is the same.
 */
bool running_work_follows(work_id earlier);

/* The latest that NCCL has queued. */
extern work_id latest_nccl_work;

#endif
