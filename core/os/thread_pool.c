#include "core/os/thread_pool.h"

#include "core/os/threads.h"

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

struct thread_pool {
  pthread_mutex_t lock;
  pthread_cond_t work_posted, work_done;
  pool_task task;
  void *argument;
  size_t count, started, finished;
  bool stopping;
  int worker_count;
  pthread_t workers[];
};

/* The lock must be held. The thread that posts the tasks runs them too, so a worker that wakes late
 * delays nothing. */
static void run_tasks(thread_pool *pool) {
  while (pool->started < pool->count) {
    size_t index = pool->started++;
    pthread_mutex_unlock(&pool->lock);
    pool->task(pool->argument, index);
    pthread_mutex_lock(&pool->lock);
    if (++pool->finished == pool->count) pthread_cond_signal(&pool->work_done);
  }
}

static void *work(void *argument) {
  thread_pool *pool = argument;
  pthread_mutex_lock(&pool->lock);
  for (run_tasks(pool); !pool->stopping; run_tasks(pool))
    pthread_cond_wait(&pool->work_posted, &pool->lock);
  pthread_mutex_unlock(&pool->lock);
  return NULL;
}

halay_status thread_pool_create(int threads, thread_pool **pool) {
  thread_pool *made = calloc(1, sizeof *made + (size_t)threads * sizeof made->workers[0]);
  if (!made) return OUT_OF_MEMORY("the thread pool");
  pthread_mutex_init(&made->lock, NULL);
  pthread_cond_init(&made->work_posted, NULL);
  pthread_cond_init(&made->work_done, NULL);
  for (; made->worker_count < threads - 1; made->worker_count++) {
    int error = start_thread_without_signals(&made->workers[made->worker_count], work, made);
    if (error) {
      thread_pool_destroy(made);
      return FAIL(HALAY_ERROR_RESOURCE, "cannot start %d threads (%s); lower HALAY_THREADS",
                  threads, strerror(error));
    }
  }
  *pool = made;
  return HALAY_OK;
}

void thread_pool_destroy(thread_pool *pool) {
  if (!pool) return;
  pthread_mutex_lock(&pool->lock);
  pool->stopping = true;
  pthread_cond_broadcast(&pool->work_posted);
  pthread_mutex_unlock(&pool->lock);
  for (int i = 0; i < pool->worker_count; i++) pthread_join(pool->workers[i], NULL);
  pthread_cond_destroy(&pool->work_done);
  pthread_cond_destroy(&pool->work_posted);
  pthread_mutex_destroy(&pool->lock);
  free(pool);
}

void thread_pool_run(thread_pool *pool, pool_task task, void *argument, size_t count) {
  pthread_mutex_lock(&pool->lock);
  pool->task = task;
  pool->argument = argument;
  pool->count = count;
  pool->started = pool->finished = 0;
  if (count > 1) pthread_cond_broadcast(&pool->work_posted);
  run_tasks(pool);
  while (pool->finished < count) pthread_cond_wait(&pool->work_done, &pool->lock);
  pthread_mutex_unlock(&pool->lock);
}
