/* An NCCL communicator with a watchdog.
 *
 * NCCL has no timeout, and after a network fault its kernels never end. The caller may by then be
 * blocked in a CUDA call of its own, where Halay cannot poll. So a thread watches the stream, and
 * aborts the communicator on an error or at the deadline; Halay's next call then reports why. */
#ifndef HALAY_COLLECTIVES_GPU_COMMUNICATOR_H
#define HALAY_COLLECTIVES_GPU_COMMUNICATOR_H

#include "collectives/gpu/gpu.h"
#include "collectives/gpu/nccl_library.h"

#include <pthread.h>
#include <stdatomic.h>

typedef struct communicator {
  nccl_library nccl;
  process_set *set;
  gpu_device
      device; /* a copy that tells nobody of faults, since the watchdog may not touch the set */
  stream_handle stream;
  double timeout_seconds;

  /* Guards what follows, and keeps the watchdog out while NCCL is in use. It is recursive, because
   * a wait that breaks the set aborts the communicator. */
  pthread_mutex_t lock;
  comm_handle comm; /* NULL once aborted */
  bool has_unwatched_work, is_closing;

  pthread_t watchdog;
  pthread_cond_t wake;
  bool has_watchdog;
  event_handle watched;

  /* The watchdog writes the text before the status, and both before it aborts. */
  _Atomic halay_status verdict;
  char verdict_text[ERROR_TEXT_BYTES];
} communicator;

/* Collective. After a failure too, `self` is ready for communicator_close. */
halay_status communicator_open(communicator *self, const gpu *owner, process_set *set,
                               double timeout_seconds);
/* Collective. The stream is idle. */
void communicator_close(communicator *self);

/* One NCCL call or group goes between these. The second takes its result and returns once the work
 * is on the stream; an error breaks the set. */
halay_status communicator_begin(communicator *self);
halay_status communicator_end(communicator *self, const char *what, int result);

/* The watchdog's verdict, if it has one. */
halay_status communicator_check(communicator *self);
void communicator_abort(communicator *self);

#endif
