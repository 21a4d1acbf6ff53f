#include "collectives/transport/gpu/pinned_transport.h"

#include "collectives/comm/call_check.h"
#include "core/util.h"

#include <stdlib.h>

#define BUFFER_BYTES (8 * MIB)

typedef struct pinned_transport {
  gpu_transport base;
  gpu_context *gpu;
  communicator *comm;
  size_t rank, ranks;
  char *outgoing, *incoming;
  sendrecv sendrecvs[]; /* one for each rank on the GPU, then one for each in pinned memory */
} pinned_transport;

static halay_status copy(const pinned_transport *self, void *to, const void *from, size_t bytes) {
  return self->gpu->device->copy(self->gpu->device, to, from, bytes, self->base.stream);
}

static halay_status pinned_broadcast(gpu_transport *base, const span *spans, size_t count,
                                     int root) {
  const pinned_transport *self = (pinned_transport *)base;
  bool is_root = self->rank == (size_t)root;
  for (const span *one = spans; one < spans + count && self->ranks > 1; one++)
    for (size_t at = 0; at < one->bytes; at += BUFFER_BYTES) {
      size_t piece = min_size(BUFFER_BYTES, one->bytes - at);
      if (is_root) TRY(copy(self, self->incoming, (char *)one->memory + at, piece));
      TRY(gpu_transport_finish(self->gpu, base));
      TRY(comm_broadcast(self->comm, self->incoming, piece, root));
      if (!is_root) TRY(copy(self, (char *)one->memory + at, self->incoming, piece));
    }
  return HALAY_OK;
}

static halay_status pinned_exchange(gpu_transport *base, const sendrecv *sendrecvs) {
  pinned_transport *self = (pinned_transport *)base;
  sendrecv *pinned = self->sendrecvs + self->ranks;
  size_t room = BUFFER_BYTES / max_size(self->ranks, 1);
  for (size_t at = 0, longest = self->ranks - 1; at < longest; at += room) {
    for (size_t peer = 0; peer < self->ranks; peer++) {
      if (peer == self->rank) continue;
      sendrecv piece = sendrecv_piece(sendrecvs[peer], at, room);
      pinned[peer] = (sendrecv){self->outgoing + peer * room, piece.from_bytes,
                                self->incoming + peer * room, piece.to_bytes};
      longest = max_size(longest, max_size(sendrecvs[peer].from_bytes, sendrecvs[peer].to_bytes));
      TRY(copy(self, self->outgoing + peer * room, piece.from, piece.from_bytes));
    }
    TRY(gpu_transport_finish(self->gpu, base));
    TRY(comm_exchange(self->comm, pinned));
    for (size_t peer = 0; peer < self->ranks; peer++)
      TRY(copy(self, sendrecv_piece(sendrecvs[peer], at, room).to, pinned[peer].to,
               pinned[peer].to_bytes));
  }
  return HALAY_OK;
}

static halay_status pinned_allgather(gpu_transport *base, const span *spans, size_t count) {
  pinned_transport *self = (pinned_transport *)base;
  for (const span *one = spans; one < spans + count; one++) {
    char *parts = one->memory;
    size_t each = one->bytes / self->ranks;
    for (size_t peer = 0; peer < self->ranks; peer++)
      self->sendrecvs[peer] =
          (sendrecv){parts + self->rank * each, each, parts + peer * each, each};
    TRY(pinned_exchange(base, self->sendrecvs));
  }
  return HALAY_OK;
}

static void pinned_destroy(gpu_transport *base) {
  pinned_transport *self = (pinned_transport *)base;
  const gpu_device *device = self->gpu->device;
  device->release_pinned(device, self->outgoing);
  device->release_pinned(device, self->incoming);
  device->destroy_stream(device, base->stream);
  free(self);
}

static halay_status create_locally(gpu_context *gpu, communicator *comm,
                                   gpu_transport **transport) {
  pinned_transport *made =
      calloc(1, sizeof *made + 2 * (size_t)comm->topology.size * sizeof(sendrecv));
  if (!made) return OUT_OF_MEMORY("the GPU transport");
  *made = (pinned_transport){.base = {.kind = TRANSPORT_MESSAGES,
                                      .broadcast = pinned_broadcast,
                                      .allgather = pinned_allgather,
                                      .exchange = pinned_exchange,
                                      .destroy = pinned_destroy},
                             .gpu = gpu,
                             .comm = comm,
                             .rank = (size_t)comm->topology.rank,
                             .ranks = (size_t)comm->topology.size};
  *transport = &made->base;
  const gpu_device *device = gpu->device;
  TRY(device->create_stream(device, &made->base.stream));
  TRY(device->create_event(device, &made->base.marker));
  TRY(device->allocate_pinned(device, BUFFER_BYTES, (void **)&made->outgoing));
  return device->allocate_pinned(device, BUFFER_BYTES, (void **)&made->incoming);
}

halay_status pinned_transport_create(gpu_context *gpu, communicator *comm,
                                     gpu_transport **transport) {
  return share_status(comm, create_locally(gpu, comm, transport));
}
