#include "collectives/transport/gpu/gpu_context.h"

#include "core/containers/hash.h"
#include "core/util.h"

#include <stdlib.h>
#include <string.h>

#define COPY_BUFFER_BYTES (1 * MIB)

/* Named collectives go through their scratch in pieces of `fusion_bytes`, within these bounds. */
#define MIN_SCRATCH_BYTES (16 * MIB)
#define MAX_SCRATCH_BYTES (256 * MIB)

/* Everything is allocated now, because later a framework's cache may hold all the GPU's memory. */
static halay_status allocate_buffers(gpu_context *self) {
  const gpu_device *device = self->device;
  TRY(cuda_backend_create(device, &self->kernels));
  TRY(watchdog_create(device, self->comm, &self->watchdog));
  TRY(device->create_event(device, &self->marker));
  for (int i = 0; i < COPY_BUFFER_COUNT; i++)
    TRY(device->create_event(device, &self->copy_done[i]));
  TRY(device->allocate_pinned(device, COPY_BUFFER_COUNT * COPY_BUFFER_BYTES,
                              (void **)&self->copy_buffers));
  TRY(device->allocate_scratch(device, sizeof(uint32_t), "a flag", &self->non_finite_flag));
  self->scratch_bytes =
      min_size(max_size(self->settings->fusion_bytes, MIN_SCRATCH_BYTES), MAX_SCRATCH_BYTES);
  TRY(device->allocate_scratch(device, self->scratch_bytes, "named collectives",
                               (void **)&self->packed));
  return device->allocate_scratch(device, self->scratch_bytes, "named collectives",
                                  (void **)&self->received);
}

halay_status gpu_create(communicator *comm, const settings *chosen, int index,
                        gpu_context **result) {
  gpu_device *device = NULL;
  TRY(gpu_device_open(index, comm->topology.local_rank, &device));
  gpu_context *made = malloc(sizeof *made);
  if (!made) {
    device->destroy(device);
    return OUT_OF_MEMORY("a GPU's handle");
  }
  *made = (gpu_context){.device = device, .comm = comm, .settings = chosen};
  halay_status status = allocate_buffers(made);
  if (status == HALAY_OK)
    *result = made;
  else
    gpu_destroy(made);
  /* Nothing is broken yet, so a fault this early only means that the GPU is unusable. */
  return status == HALAY_ERROR_DEVICE ? HALAY_ERROR_UNSUPPORTED : status;
}

static void break_on_device_fault(void *comm) { comm_break_all(comm, HALAY_ERROR_DEVICE); }
static halay_status check_watchdog(void *watcher) { return watchdog_check(watcher); }
static void abort_nccl(void *watcher, halay_status fault) { watchdog_abort(watcher, fault); }

void gpu_attach(gpu_context *self) {
  self->device->on_fault = break_on_device_fault;
  self->device->listener = self->comm;
  self->hooks = (fault_hooks){check_watchdog, abort_nccl, self->watchdog};
  self->comm->hooks = &self->hooks;
}

void gpu_close_transport(gpu_context *self, gpu_transport *transport) {
  if (!transport) return;
  if (self->latest_transport == transport) self->latest_transport = NULL;
  self->device->destroy_event(self->device, transport->marker);
  transport->destroy(transport);
}

halay_status gpu_switch_transport(gpu_context *self, gpu_transport *transport) {
  gpu_transport *latest = self->latest_transport;
  if (!transport || transport == latest) return HALAY_OK;
  self->latest_transport = transport;
  if (!latest) return HALAY_OK;
  TRY(self->device->record(self->device, latest->marker, latest->stream));
  return self->device->wait(self->device, transport->stream, latest->marker);
}

halay_status gpu_transport_finish(gpu_context *gpu, gpu_transport *transport) {
  TRY(gpu->device->record(gpu->device, transport->marker, transport->stream));
  return gpu_await(gpu, transport->marker);
}

void gpu_destroy(gpu_context *self) {
  if (!self) return;
  gpu_device *device = self->device;
  gpu_close_transport(self, self->transport);
  self->comm->hooks = NULL;
  watchdog_destroy(self->watchdog);
  if (self->kernels) self->kernels->destroy(self->kernels);
  device->base.release(&device->base, self->non_finite_flag, sizeof(uint32_t));
  device->base.release(&device->base, self->packed, self->scratch_bytes);
  device->base.release(&device->base, self->received, self->scratch_bytes);
  device->release_pinned(device, self->copy_buffers);
  for (int i = 0; i < COPY_BUFFER_COUNT; i++) device->destroy_event(device, self->copy_done[i]);
  device->destroy_event(device, self->marker);
  device->destroy(device);
  free(self);
}

halay_status gpu_order(gpu_context *self, stream_handle later, stream_handle earlier) {
  if (later == earlier) return HALAY_OK;
  TRY(self->device->record(self->device, self->marker, earlier));
  return self->device->wait(self->device, later, self->marker);
}

halay_status gpu_await(gpu_context *self, event_handle event) {
  for (wait_clock clock = {0};;) {
    bool is_done = false;
    TRY(self->device->query(self->device, event, &is_done));
    /* Aborted work also completes its event, so a completed event does not prove success. */
    if (is_done) return comm_check(self->comm);
    TRY(comm_idle(self->comm, &clock, OWN_GPU));
  }
}

halay_status gpu_finish(gpu_context *self, stream_handle stream) {
  TRY(self->device->record(self->device, self->marker, stream));
  return gpu_await(self, self->marker);
}

halay_status gpu_drain(gpu_context *self) {
  if (self->latest_transport) TRY(gpu_transport_finish(self, self->latest_transport));
  return self->device->synchronize(self->device);
}

static halay_status take_copy_buffer(gpu_context *self, char **memory, event_handle *done) {
  size_t i = self->copy_count++ % COPY_BUFFER_COUNT;
  *memory = self->copy_buffers + i * COPY_BUFFER_BYTES;
  *done = self->copy_done[i];
  return gpu_await(self, *done);
}

halay_status gpu_upload(gpu_context *self, void *to, const void *host, size_t bytes,
                        stream_handle stream) {
  for (size_t at = 0; at < bytes; at += COPY_BUFFER_BYTES) {
    size_t piece = min_size(COPY_BUFFER_BYTES, bytes - at);
    char *pinned = NULL;
    event_handle done = NULL;
    TRY(take_copy_buffer(self, &pinned, &done));
    memcpy(pinned, (const char *)host + at, piece);
    TRY(self->device->copy(self->device, (char *)to + at, pinned, piece, stream));
    TRY(self->device->record(self->device, done, stream));
  }
  return HALAY_OK;
}

/* `bytes` must fit in one copy buffer. They stay at `pinned` until the next copy. */
static halay_status fetch(gpu_context *self, const char *from, size_t bytes, stream_handle stream,
                          char **pinned) {
  event_handle done = NULL;
  TRY(take_copy_buffer(self, pinned, &done));
  TRY(self->device->copy(self->device, *pinned, from, bytes, stream));
  TRY(self->device->record(self->device, done, stream));
  return gpu_await(self, done);
}

halay_status gpu_download(gpu_context *self, void *host, const void *from, size_t bytes,
                          stream_handle stream) {
  for (size_t at = 0; at < bytes; at += COPY_BUFFER_BYTES) {
    size_t piece = min_size(COPY_BUFFER_BYTES, bytes - at);
    char *pinned = NULL;
    TRY(fetch(self, (const char *)from + at, piece, stream, &pinned));
    memcpy((char *)host + at, pinned, piece);
  }
  return HALAY_OK;
}

uint64_t gpu_hash(gpu_context *self, const void *memory, size_t bytes, stream_handle stream) {
  uint64_t hash = 0;
  for (size_t at = 0; at < bytes; at += COPY_BUFFER_BYTES) {
    size_t piece = min_size(COPY_BUFFER_BYTES, bytes - at);
    char *pinned = NULL;
    if (fetch(self, (const char *)memory + at, piece, stream, &pinned) != HALAY_OK) break;
    hash = hash_bytes(pinned, piece, hash);
  }
  return hash;
}
