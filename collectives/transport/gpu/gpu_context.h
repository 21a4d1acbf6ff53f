/* A rank's GPU, with its kernels, transports and scratch memory. A fault on the GPU breaks the
 * communicator, and the host's waits for the GPU have a deadline. */
#pragma once

#include "collectives/transport/gpu/transport.h"
#include "collectives/transport/gpu/watchdog.h"
#include "kernels/backend.h"

/* How many uploads the host may be ahead of the GPU. */
enum { COPY_BUFFER_COUNT = 8 };

typedef struct gpu_context {
  gpu_device *device;
  backend *kernels;
  communicator *comm;
  const settings *settings;
  watchdog *watchdog;
  fault_hooks hooks;

  gpu_transport *transport; /* over all ranks; NULL until gpu_connect, and for a lone rank */
  gpu_transport *latest_transport;
  /* Scratch for named collectives. All transports share it, since their work has one order. */
  char *packed, *received;
  size_t scratch_bytes; /* of each buffer */

  /* Only the thread that calls the optimizers uses the remaining fields. */
  event_handle marker;
  void *non_finite_flag; /* a uint32_t, for halay_all_finite */
  char *copy_buffers;    /* a ring of pinned buffers, which all uploads and downloads go through */
  event_handle copy_done[COPY_BUFFER_COUNT];
  size_t copy_count;
} gpu_context;

/* Local. `index` is as for gpu_device_open. A fault breaks `comm` only after gpu_attach. */
halay_status gpu_create(communicator *comm, const settings *chosen, int index,
                        gpu_context **result);
void gpu_attach(gpu_context *self);
/* Collective if the GPU is connected. The GPU must have been drained. */
void gpu_destroy(gpu_context *self);

/* Collective. The transport's stream must be idle. */
void gpu_close_transport(gpu_context *self, gpu_transport *transport);
/* Makes the transport's coming work wait for that of the transport used last, because NCCL needs
 * one order of calls across all its communicators. */
halay_status gpu_switch_transport(gpu_context *self, gpu_transport *transport);
/* Makes work that is queued on `later` from now on wait for the work that is now on `earlier`. */
halay_status gpu_order(gpu_context *self, stream_handle later, stream_handle earlier);

/* The host waits for an event, a stream, a transport's stream or the whole GPU. Any thread may call
 * gpu_await. */
halay_status gpu_await(gpu_context *self, event_handle event);
halay_status gpu_finish(gpu_context *self, stream_handle stream);
halay_status gpu_transport_finish(gpu_context *gpu, gpu_transport *transport);
halay_status gpu_drain(gpu_context *self);

/* These copies have finished with the `host` memory when they return. */
halay_status gpu_upload(gpu_context *self, void *to, const void *host, size_t bytes,
                        stream_handle stream);
halay_status gpu_download(gpu_context *self, void *host, const void *from, size_t bytes,
                          stream_handle stream);
/* Hashes GPU memory on the host. A failure shows only as a broken communicator. */
uint64_t gpu_hash(gpu_context *self, const void *memory, size_t bytes, stream_handle stream);
