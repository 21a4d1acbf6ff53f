/* A rank's GPU within a process set: a fault on it breaks the set, and waits have a deadline. */
#ifndef HALAY_COLLECTIVES_GPU_GPU_H
#define HALAY_COLLECTIVES_GPU_GPU_H

#include "collectives/process_set.h"
#include "core/gpu_device.h"

/* How many uploads the host may be ahead by. */
enum { RING_SLOTS = 8 };

typedef struct gpu {
  gpu_device *device;
  process_set *set;
  struct gpu_link *link; /* NULL if there is nobody to talk to */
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
