#include "collectives/transport/gpu/watchdog.h"

#include "collectives/mpi/lifetime.h"
#include "core/containers/list.h"
#include "core/os/threads.h"
#include "core/util.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { POLL_NANOSECONDS = 100000000, NANOSECONDS = 1000000000 };
/* How long the aborts may take, and how long past the timeout an inspection may take. */
static const double grace_seconds = 10;
/* How long the peers get to hear of a fault. Their watchdogs inspect several times within it. */
static const double notice_seconds = 0.5;

struct watchdog {
  const gpu_device *device;
  gpu_device unhooked_device; /* has no on_fault hook, which would call MPI from these threads */
  communicator *comm;
  const settings *settings;
  _Atomic uint32_t *abort_flag; /* in pinned memory */

  /* The watching thread holds this lock while it inspects or aborts. */
  pthread_mutex_t list_lock;
  list communicators;
  atomic_uint inspections; /* the timing thread takes a change in this count as progress */

  /* This lock is never held during a call into CUDA or NCCL. */
  pthread_mutex_t lock;
  pthread_cond_t changed;
  pthread_t watching_thread, timing_thread;
  bool has_watching_thread, has_timing_thread, is_closing, has_finished;
  _Atomic halay_status fault; /* written after fault_text */
  char fault_text[ERROR_TEXT_BYTES];
};

/* `lock` must be held. */
static void wait_a_moment(watchdog *self) {
  struct timespec until;
  clock_gettime(CLOCK_MONOTONIC, &until);
  until.tv_nsec += POLL_NANOSECONDS;
  until.tv_sec += until.tv_nsec / NANOSECONDS;
  until.tv_nsec %= NANOSECONDS;
  pthread_cond_timedwait(&self->changed, &self->lock, &until);
}

static void set_and_signal(watchdog *self, bool *flag) {
  pthread_mutex_lock(&self->lock);
  *flag = true;
  pthread_cond_broadcast(&self->changed);
  pthread_mutex_unlock(&self->lock);
}

/* A launcher ends the job when one rank fails. This calls _exit, because MPI_Abort could wait for a
 * dead network, and exit's handlers could wait for the GPU. */
static void end_job(const watchdog *self, const char *reason) {
  log_write(&self->settings->log, HALAY_LOG_ERROR, "rank %d ends the job: %s",
            self->comm->topology.rank, reason);
  _exit(EXIT_FAILURE);
}

/* ---- Faults. */

halay_status watchdog_check(const watchdog *self) {
  halay_status fault = self->fault;
  return fault == HALAY_OK ? fault : FAIL(fault, "%s", self->fault_text);
}

void watchdog_abort(watchdog *self, halay_status fault) {
  pthread_mutex_lock(&self->lock);
  if (self->fault == HALAY_OK) {
    snprintf(self->fault_text, sizeof self->fault_text, "%s", halay_last_error());
    if (self->has_watching_thread)
      log_write(&self->settings->log, HALAY_LOG_ERROR,
                "rank %d aborts NCCL, so the results of unfinished operations are undefined: %s",
                self->comm->topology.rank, self->fault_text);
    self->fault = fault;
    *self->abort_flag = 1;
    pthread_cond_broadcast(&self->changed);
  }
  pthread_mutex_unlock(&self->lock);
}

void watchdog_await_abort(watchdog *self) {
  pthread_mutex_lock(&self->lock);
  while (self->fault != HALAY_OK && self->has_watching_thread && !self->has_finished)
    wait_a_moment(self);
  pthread_mutex_unlock(&self->lock);
}

halay_status watchdog_copy_abort_flag(const watchdog *self, uint32_t *on_gpu,
                                      stream_handle stream) {
  return self->device->copy(self->device, on_gpu, (const void *)self->abort_flag, sizeof *on_gpu,
                            stream);
}

/* ---- The watching thread. */

static halay_status inspect_all(watchdog *self) {
  halay_status status = HALAY_OK;
  bool is_waiting = false;
  pthread_mutex_lock(&self->list_lock);
  for (size_t i = 0; i < self->communicators.count && status == HALAY_OK; i++) {
    nccl_communicator *nccl_comm = self->communicators.items[i];
    status = nccl_comm_inspect(nccl_comm, &self->unhooked_device,
                               self->settings->timeouts.timeout_seconds);
    is_waiting |= nccl_comm->is_watched;
  }
  pthread_mutex_unlock(&self->list_lock);
  self->inspections++;
  bool listens = status == HALAY_OK && is_waiting && mpi_allows_threads();
  return listens ? comm_poll_faults(self->comm) : status;
}

/* An aborted kernel still signals its peers, whose calls can then end with garbage. So the peers
 * get time to raise their own abort flags first. */
static void prepare_to_abort_work(watchdog *self) {
  if (self->settings->exits_on_abort)
    end_job(self, "NCCL had work in flight; with HALAY_EXIT_ON_ABORT=off the program goes on");
  if (mpi_allows_threads()) comm_announce_fault(self->comm, watchdog_check(self));
  nap(notice_seconds);
}

static void *abort_one(void *nccl_comm) {
  nccl_comm_abort(nccl_comm);
  return NULL;
}

/* One abort waits for the stuck kernels of the other communicators, so each has its own thread. */
static void abort_all(watchdog *self, bool may_query_gpu) {
  pthread_mutex_lock(&self->list_lock);
  const list *all = &self->communicators;
  bool has_work = !may_query_gpu;
  for (size_t i = 0; i < all->count && may_query_gpu; i++)
    has_work |= nccl_comm_has_work_in_flight(all->items[i], &self->unhooked_device);
  if (has_work) prepare_to_abort_work(self);
  for (size_t i = 0; i < all->count; i++) {
    nccl_communicator *nccl_comm = all->items[i];
    nccl_comm->has_abort_thread =
        start_thread_without_signals(&nccl_comm->abort_thread, abort_one, nccl_comm) == 0;
  }
  for (size_t i = 0; i < all->count; i++) {
    nccl_communicator *nccl_comm = all->items[i];
    if (nccl_comm->has_abort_thread)
      pthread_join(nccl_comm->abort_thread, NULL);
    else
      nccl_comm_abort(nccl_comm);
  }
  pthread_mutex_unlock(&self->list_lock);
}

static bool await_next_inspection(watchdog *self) {
  pthread_mutex_lock(&self->lock);
  if (!self->is_closing && self->fault == HALAY_OK) wait_a_moment(self);
  bool goes_on = !self->is_closing && self->fault == HALAY_OK;
  pthread_mutex_unlock(&self->lock);
  return goes_on;
}

static void *watch(void *argument) {
  watchdog *self = argument;
  pthread_setname_np(pthread_self(), "halay-watchdog");
  halay_status status = self->unhooked_device.adopt_thread(&self->unhooked_device);
  bool may_query_gpu = status == HALAY_OK;
  while (status == HALAY_OK && await_next_inspection(self)) status = inspect_all(self);
  if (status != HALAY_OK) watchdog_abort(self, status);
  if (self->fault != HALAY_OK) abort_all(self, may_query_gpu);
  set_and_signal(self, &self->has_finished);
  return NULL;
}

/* ---- The timing thread. */

static void *run_timer(void *argument) {
  watchdog *self = argument;
  pthread_setname_np(pthread_self(), "halay-timer");
  wait_clock since_inspection = {0};
  wait_clock since_fault = {0};
  pthread_mutex_lock(&self->lock);
  for (unsigned seen = 0; !self->has_finished; wait_a_moment(self)) {
    if (seen != self->inspections) since_inspection = (wait_clock){0};
    seen = self->inspections;
    if (self->fault != HALAY_OK && wait_clock_tick(&since_fault) > grace_seconds)
      end_job(self, "ncclCommAbort, or a call that it waits for, has not returned");
    /* An inspection can wait up to the timeout for a communicator's lock. */
    if (self->fault == HALAY_OK && wait_clock_tick(&since_inspection) >
                                       self->settings->timeouts.timeout_seconds + grace_seconds)
      end_job(self, "a call into CUDA or NCCL has not returned within HALAY_TIMEOUT_SECONDS");
  }
  pthread_mutex_unlock(&self->lock);
  return NULL;
}

/* ---- Creating and destroying. */

halay_status watchdog_create(const gpu_device *device, communicator *comm, watchdog **result) {
  watchdog *made = *result = malloc(sizeof *made);
  if (!made) return OUT_OF_MEMORY("the watchdog");
  *made = (watchdog){.device = device,
                     .unhooked_device = *device,
                     .comm = comm,
                     .settings = comm->settings,
                     .list_lock = PTHREAD_MUTEX_INITIALIZER,
                     .lock = PTHREAD_MUTEX_INITIALIZER};
  made->unhooked_device.on_fault = NULL;
  pthread_condattr_t monotonic;
  pthread_condattr_init(&monotonic);
  pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
  pthread_cond_init(&made->changed, &monotonic);
  pthread_condattr_destroy(&monotonic);
  TRY(device->allocate_pinned(device, sizeof *made->abort_flag, (void **)&made->abort_flag));
  *made->abort_flag = 0;
  return HALAY_OK;
}

void watchdog_destroy(watchdog *self) {
  if (!self) return;
  set_and_signal(self, &self->is_closing);
  if (self->has_watching_thread) pthread_join(self->watching_thread, NULL);
  if (self->has_timing_thread) pthread_join(self->timing_thread, NULL);
  self->device->release_pinned(self->device, (void *)self->abort_flag);
  list_clear(&self->communicators, NULL);
  pthread_cond_destroy(&self->changed);
  free(self);
}

static halay_status start_once(watchdog *self, bool *is_started, pthread_t *thread,
                               void *(*run)(void *)) {
  pthread_mutex_lock(&self->lock);
  int error = *is_started ? 0 : start_thread_without_signals(thread, run, self);
  *is_started = error == 0;
  pthread_mutex_unlock(&self->lock);
  if (error == 0) return HALAY_OK;
  return FAIL(HALAY_ERROR_RESOURCE, "cannot start a thread to watch NCCL: %s", strerror(error));
}

halay_status watchdog_add(watchdog *self, nccl_communicator *nccl_comm) {
  TRY(start_once(self, &self->has_watching_thread, &self->watching_thread, watch));
  TRY(start_once(self, &self->has_timing_thread, &self->timing_thread, run_timer));
  pthread_mutex_lock(&self->list_lock);
  halay_status status = list_append(&self->communicators, nccl_comm);
  pthread_mutex_unlock(&self->list_lock);
  return status;
}

void watchdog_remove(watchdog *self, nccl_communicator *nccl_comm) {
  watchdog_await_abort(self);
  pthread_mutex_lock(&self->list_lock);
  list_remove(&self->communicators, nccl_comm);
  pthread_mutex_unlock(&self->list_lock);
}
