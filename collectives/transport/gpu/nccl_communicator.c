#include "collectives/transport/gpu/nccl_communicator.h"

#include "collectives/comm/call_check.h"

static int async_result(const nccl_communicator *self) {
  int result = NCCL_SUCCESS;
  int asking = self->nccl.async_error(self->handle, &result);
  return asking == NCCL_SUCCESS ? result : asking;
}

/* ---- Calls. */

halay_status nccl_comm_begin(nccl_communicator *self) {
  pthread_mutex_lock(&self->lock);
  /* The watchdog records its fault before it aborts, so this finds an aborted communicator too. */
  halay_status status = comm_check(self->comm);
  if (status != HALAY_OK) pthread_mutex_unlock(&self->lock);
  return status;
}

static halay_status await_call(nccl_communicator *self, const char *what, int result) {
  /* A non-blocking init may report success while it is still under way. */
  if (result == NCCL_SUCCESS || result == NCCL_IN_PROGRESS) result = async_result(self);
  for (wait_clock clock = {0}; result == NCCL_IN_PROGRESS; result = async_result(self))
    TRY(comm_idle(self->comm, &clock, ANY_RANK));
  /* NCCL 2.19 to 2.25 keep the communicator in the thread's group list until another call on it,
   * and crash if the thread uses a different communicator first. */
  if (result == NCCL_SUCCESS) result = self->nccl.count(self->handle, &(int){0});
  if (result == NCCL_SUCCESS) return HALAY_OK;
  return comm_break_all(self->comm, nccl_fail(&self->nccl, what, result));
}

halay_status nccl_comm_end(nccl_communicator *self, const char *what, int result) {
  halay_status status = await_call(self, what, result);
  if (status == HALAY_OK)
    status = self->device->record(self->device, self->latest_call, self->stream);
  self->has_unwatched_work = true;
  pthread_mutex_unlock(&self->lock);
  return status;
}

/* ---- The watchdog's side. */

/* The deadline applies to what was queued when the watch began, so a stream that is always busy but
 * keeps moving never reaches it. An idle one costs no CUDA call. */
static halay_status inspect(nccl_communicator *self, const gpu_device *device,
                            double timeout_seconds) {
  if (!self->handle || comm_is_broken(self->comm) ||
      (!self->is_watched && !self->has_unwatched_work))
    return HALAY_OK;
  int result = async_result(self);
  if (result != NCCL_SUCCESS) return nccl_fail(&self->nccl, "an NCCL operation", result);
  if (!self->is_watched) {
    TRY(device->record(device, self->watched, self->stream));
    self->has_unwatched_work = false;
    self->watched_for = (wait_clock){0};
  }
  bool is_done = false;
  TRY(device->query(device, self->watched, &is_done));
  self->is_watched = !is_done;
  if (is_done || wait_clock_tick(&self->watched_for) <= timeout_seconds) return HALAY_OK;
  return FAIL(HALAY_ERROR_TIMEOUT,
              "an NCCL operation has waited %g s for the other ranks; the limit is "
              "timeout_seconds, or else HALAY_TIMEOUT_SECONDS",
              timeout_seconds);
}

halay_status nccl_comm_inspect(nccl_communicator *self, const gpu_device *device,
                               double timeout_seconds) {
  pthread_mutex_lock(&self->lock);
  halay_status status = inspect(self, device, timeout_seconds);
  pthread_mutex_unlock(&self->lock);
  return status;
}

/* A failed query counts as no work, because after a CUDA fault nothing runs any more, and the
 * program's own calls fail too. */
bool nccl_comm_has_work_in_flight(const nccl_communicator *self, const gpu_device *device) {
  bool is_done = false;
  return device->query(device, self->latest_call, &is_done) == HALAY_OK && !is_done;
}

void nccl_comm_abort(nccl_communicator *self) {
  pthread_mutex_lock(&self->lock);
  if (self->handle) self->nccl.abort(self->handle);
  self->handle = NULL;
  pthread_mutex_unlock(&self->lock);
}

/* ---- Opening and closing. */

halay_status nccl_comm_init(nccl_communicator *self, const gpu_device *device, communicator *comm) {
  *self = (nccl_communicator){.comm = comm, .device = device, .lock = PTHREAD_MUTEX_INITIALIZER};
  TRY(nccl_library_load(&self->nccl));
  TRY(device->create_stream(device, &self->stream));
  TRY(device->create_event(device, &self->latest_call));
  return device->create_event(device, &self->watched);
}

void nccl_comm_free(nccl_communicator *self) {
  self->device->destroy_event(self->device, self->watched);
  self->device->destroy_event(self->device, self->latest_call);
  self->device->destroy_stream(self->device, self->stream);
}

static halay_status make_id(nccl_communicator *self) {
  int result = self->comm->topology.rank == 0 ? self->nccl.unique_id(&self->id) : NCCL_SUCCESS;
  if (result == NCCL_SUCCESS) return HALAY_OK;
  return comm_break_all(self->comm, nccl_fail(&self->nccl, "ncclGetUniqueId", result));
}

static halay_status init_rank(nccl_communicator *self) {
  const comm_topology *topology = &self->comm->topology;
  nccl_config config = NCCL_NON_BLOCKING;
  int previous = 0;
  TRY(self->device->enter(self->device, &previous));
  int result = self->nccl.init(&self->handle, topology->size, self->id, topology->rank, &config);
  self->device->leave(self->device, previous);
  return await_call(self, "ncclCommInitRankConfig", result);
}

halay_status nccl_comm_connect(nccl_communicator *self) {
  TRY(share_status(self->comm, make_id(self)));
  TRY(comm_broadcast(self->comm, &self->id, sizeof self->id, 0));
  TRY(nccl_comm_begin(self));
  halay_status status = init_rank(self);
  pthread_mutex_unlock(&self->lock);
  return status;
}

/* If `comm` is broken, or breaks here, the watchdog aborts NCCL's communicator instead. */
void nccl_comm_disconnect(nccl_communicator *self) {
  if (nccl_comm_begin(self) != HALAY_OK) return;
  if (self->handle &&
      await_call(self, "ncclCommFinalize", self->nccl.finalize(self->handle)) == HALAY_OK) {
    self->nccl.destroy(self->handle);
    self->handle = NULL;
  }
  pthread_mutex_unlock(&self->lock);
}
