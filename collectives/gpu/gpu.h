/* A rank's GPU within a process set: a fault on it breaks the set, and waits have a deadline. */
#ifndef HALAY_COLLECTIVES_GPU_GPU_H
#define HALAY_COLLECTIVES_GPU_GPU_H

#include "collectives/waiting.h"
#include "core/gpu_device.h"
#include "core/list.h"

#include <pthread.h>

/* How many uploads the host may be ahead by. */
enum { RING_SLOTS = 8 };

typedef struct gpu {
  gpu_device *device;
  process_set *set;
  struct gpu_link *link; /* over all ranks; NULL if there is nobody to talk to */

  /* Every link, of any process set. They stop when the set breaks. */
  pthread_mutex_t links_lock;
  list links;
  struct gpu_link *latest_link;

  /* The rest is for one thread at a time: that of the optimizers. */
  event_handle marker;

  /* Pinned memory that all copies from and to the host go through. */
  char *ring;
  event_handle slot_done[RING_SLOTS];
  size_t slots_used;
} gpu;

/* Local. `index` is as for gpu_device_open. No fault breaks the set until gpu_join. */
halay_status gpu_create(process_set *set, int index, gpu **result);
/* Collective. Sets up the link, with one warning if it cannot be NCCL's. */
halay_status gpu_join(gpu *self, const settings *chosen);
/* Collective once joined. The GPU has been drained. */
void gpu_destroy(gpu *self);

/* Collective over `set`. Another link, for a subset or a lone rank. It must be idle to be closed.
 */
halay_status gpu_open_link(gpu *self, process_set *set, const settings *chosen,
                           struct gpu_link **link);
void gpu_close_link(gpu *self, struct gpu_link *link);
/* Puts the link's coming work after that of the link used last. NCCL needs one order among all. */
halay_status gpu_turn_to(gpu *self, struct gpu_link *link);

/* The host waits for an event. Any thread may. */
halay_status gpu_await(gpu *self, event_handle event);

/* What is queued on `later` from now on waits for what is now on `earlier`. */
halay_status gpu_order(gpu *self, stream_handle later, stream_handle earlier);
/* The host waits for a stream, or for all of them. */
halay_status gpu_finish(gpu *self, stream_handle stream);
halay_status gpu_drain(gpu *self);

/* The host's side is done with on return. */
halay_status gpu_upload(gpu *self, void *to, const void *host, size_t bytes, stream_handle stream);
halay_status gpu_download(gpu *self, void *host, const void *from, size_t bytes,
                          stream_handle stream);
/* A failure breaks the set. */
uint64_t gpu_hash(gpu *self, const void *memory, size_t bytes, stream_handle stream);

#endif
