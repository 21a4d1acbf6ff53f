/* A rank's GPU within a process set: a fault on it breaks the set, and waits have a deadline. */
#ifndef HALAY_COLLECTIVES_TRANSPORT_GPU_GPU_CONTEXT_H
#define HALAY_COLLECTIVES_TRANSPORT_GPU_GPU_CONTEXT_H

#include "collectives/transport/gpu/watchdog.h"
#include "kernels/backend.h"

/* How many uploads the host may be ahead by. */
enum { COPY_BUFFER_COUNT = 8 };

typedef struct gpu_context {
  gpu_device *device;
  backend *kernels;
  communicator *comm;
  const settings *settings;
  watchdog *watchdog;
  fault_hooks hooks;

  /* Over all ranks. It is NULL until gpu_connect, and also if there is nobody to talk to. */
  struct gpu_transport *transport;
  struct gpu_transport *latest_transport;
  /* Scratch for named collectives. All links can share it, since their work is in one order. */
  char *packed, *received;
  size_t scratch_bytes; /* of each */

  /* The rest is for one thread at a time: that of the optimizers. */
  event_handle marker;
  void *non_finite_flag; /* a uint32_t, for halay_all_finite */

  /* Pinned memory that all copies from and to the host go through. */
  char *copy_buffers;
  event_handle copy_done[COPY_BUFFER_COUNT];
  size_t copy_count;
} gpu_context;

/* Local. `index` is as for gpu_device_open. No fault breaks the set until gpu_attach. */
halay_status gpu_create(communicator *comm, const settings *chosen, int index,
                        gpu_context **result);
void gpu_attach(gpu_context *self);
/* Collective. Sets up the link unless there is one, with one warning if it cannot be NCCL's. */
halay_status gpu_connect(gpu_context *self);
/* Collective once connected. The GPU has been drained. */
void gpu_destroy(gpu_context *self);

/* Collective over `set`. Another link, for a subset or a lone rank. It must be idle to be closed.
 */
halay_status gpu_open_transport(gpu_context *self, communicator *comm,
                                struct gpu_transport **transport);
void gpu_close_transport(gpu_context *self, struct gpu_transport *transport);
/* Puts the link's coming work after that of the link used last. NCCL needs one order among all. */
halay_status gpu_switch_transport(gpu_context *self, struct gpu_transport *transport);

/* The host waits for an event. Any thread may. */
halay_status gpu_await(gpu_context *self, event_handle event);

/* What is queued on `later` from now on waits for what is now on `earlier`. */
halay_status gpu_order(gpu_context *self, stream_handle later, stream_handle earlier);
/* The host waits for a stream, or for all of them. */
halay_status gpu_finish(gpu_context *self, stream_handle stream);
halay_status gpu_drain(gpu_context *self);

/* The host's side is done with on return. */
halay_status gpu_upload(gpu_context *self, void *to, const void *host, size_t bytes,
                        stream_handle stream);
halay_status gpu_download(gpu_context *self, void *host, const void *from, size_t bytes,
                          stream_handle stream);
/* A failure breaks the set. */
uint64_t gpu_hash(gpu_context *self, const void *memory, size_t bytes, stream_handle stream);

#endif
