/* A non-blocking NCCL communicator, with its stream. */
#pragma once

#include "collectives/comm/waiting.h"
#include "collectives/transport/gpu/nccl_library.h"
#include "core/device/gpu_device.h"

#include <pthread.h>

typedef struct nccl_communicator {
  nccl_library nccl;
  communicator *comm;
  const gpu_device *device;
  stream_handle stream;
  nccl_id id; /* not on a stack, because MPI may write to it after a missed deadline */

  /* NCCL allows one thread at a time, so this lock keeps the watchdog out during a call. */
  pthread_mutex_t lock;
  nccl_handle handle; /* NULL until it is connected, and once it is aborted or destroyed */
  bool has_unwatched_work;
  event_handle latest_call;

  /* Only the watchdog's threads use these. The deadline applies to the work before `watched`. */
  event_handle watched;
  bool is_watched;
  wait_clock watched_for;
  pthread_t abort_thread;
  bool has_abort_thread;
} nccl_communicator;

/* Local. After a failure too, `self` is ready for nccl_comm_free. */
halay_status nccl_comm_init(nccl_communicator *self, const gpu_device *device, communicator *comm);
void nccl_comm_free(nccl_communicator *self);
/* Both are collective. The stream must be idle before disconnecting. */
halay_status nccl_comm_connect(nccl_communicator *self);
void nccl_comm_disconnect(nccl_communicator *self);

/* One NCCL call or group goes between these two. nccl_comm_end takes NCCL's result, and returns
 * once the work is on the stream. An error breaks `comm`. */
halay_status nccl_comm_begin(nccl_communicator *self);
halay_status nccl_comm_end(nccl_communicator *self, const char *what, int result);

/* ---- For the watchdog, which passes a `device` that has no on_fault hook. */

/* Fails on an asynchronous error of NCCL's, or on work that has outlasted the timeout. */
halay_status nccl_comm_inspect(nccl_communicator *self, const gpu_device *device,
                               double timeout_seconds);
bool nccl_comm_has_work_in_flight(const nccl_communicator *self, const gpu_device *device);
/* This can block until every communicator on the GPU is being aborted. */
void nccl_comm_abort(nccl_communicator *self);
