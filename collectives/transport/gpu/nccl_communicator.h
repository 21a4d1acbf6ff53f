/* An NCCL communicator that does not block, with its stream. */
#ifndef HALAY_COLLECTIVES_TRANSPORT_GPU_NCCL_COMMUNICATOR_H
#define HALAY_COLLECTIVES_TRANSPORT_GPU_NCCL_COMMUNICATOR_H

#include "collectives/comm/waiting.h"
#include "collectives/transport/gpu/nccl_library.h"
#include "core/device/gpu_device.h"

#include <pthread.h>

typedef struct communicator {
  nccl_library nccl;
  process_set *set;
  const gpu_device *device;
  stream_handle stream;

  /* NCCL allows one thread at a time, so this lock keeps the watchdog out during a call. */
  pthread_mutex_t lock;
  comm_handle comm; /* NULL until it is connected, and once it is aborted or destroyed */
  bool has_unwatched_work;
  event_handle latest_call;

  /* Only the watchdog's threads use these. The deadline applies to the work before the event. */
  event_handle watched;
  bool is_watched;
  wait_clock watched_for;
  pthread_t abort_thread;
  bool has_abort_thread;
} communicator;

/* Local. After a failure too, `self` is ready for communicator_free. */
halay_status communicator_init(communicator *self, const gpu_device *card, process_set *set);
void communicator_free(communicator *self);
/* Both are collective. The stream must be idle before disconnecting. */
halay_status communicator_connect(communicator *self);
void communicator_disconnect(communicator *self);

/* One NCCL call or group goes between these. The second takes its result and returns once the work
 * is on the stream; an error breaks the set. */
halay_status communicator_begin(communicator *self);
halay_status communicator_end(communicator *self, const char *what, int result);

/* ---- For the watchdog, which passes a `card` that reports its faults to nobody. */

/* Fails on an asynchronous error of NCCL's, or on work that has outlasted the timeout. */
halay_status communicator_inspect(communicator *self, const gpu_device *card,
                                  double timeout_seconds);
bool communicator_has_work_in_flight(const communicator *self, const gpu_device *card);
/* This can block until every communicator on the GPU is being aborted. */
void communicator_abort(communicator *self);

#endif
