/* Threads that share a batch of tasks with their caller. OpenMP would tie the host program to one
 * runtime and to OMP_NUM_THREADS, which launchers set for other reasons. */
#pragma once

#include "core/status.h"

typedef struct thread_pool thread_pool;
typedef void (*pool_task)(void *argument, size_t index);

/* `threads` includes the calling thread. */
halay_status thread_pool_create(int threads, thread_pool **pool);
void thread_pool_destroy(thread_pool *pool);

/* Runs task(argument, 0) to task(argument, count - 1), and returns when all are done. */
void thread_pool_run(thread_pool *pool, pool_task task, void *argument, size_t count);
