/* GPU memory over NCCL. */
#include "collectives/agreement.h"
#include "collectives/gpu/communicator.h"
#include "collectives/gpu/link.h"

#include <stdlib.h>

typedef struct nccl_link {
  gpu_link base;
  communicator shared;
} nccl_link;

static communicator *of(gpu_link *link) { return &((nccl_link *)link)->shared; }

static size_t own_rank(const communicator *self) { return (size_t)set_layout_of(self->set)->rank; }

/* A group must be closed even if posting to it failed. */
static int close_group(const communicator *self, int posting) {
  int closing = self->nccl.group_end();
  return posting == NCCL_SUCCESS ? closing : posting;
}

static int post_broadcasts(const communicator *self, const span *spans, size_t count, int root) {
  int result = NCCL_SUCCESS;
  for (const span *one = spans; one < spans + count && result == NCCL_SUCCESS; one++)
    result = self->nccl.broadcast(one->memory, one->memory, one->bytes, NCCL_BYTES, root,
                                  self->comm, self->stream);
  return result;
}

static halay_status nccl_broadcast(gpu_link *link, const span *spans, size_t count, int root) {
  communicator *self = of(link);
  TRY(communicator_begin(self));
  int result = self->nccl.group_start();
  if (result == NCCL_SUCCESS) result = close_group(self, post_broadcasts(self, spans, count, root));
  return communicator_end(self, "ncclBroadcast", result);
}

static halay_status nccl_allgather(gpu_link *link, void *parts, size_t bytes_each) {
  communicator *self = of(link);
  if (bytes_each == 0) return HALAY_OK;
  TRY(communicator_begin(self));
  int result = self->nccl.allgather((char *)parts + own_rank(self) * bytes_each, parts, bytes_each,
                                    NCCL_BYTES, self->comm, self->stream);
  return communicator_end(self, "ncclAllGather", result);
}

static halay_status nccl_allreduce(gpu_link *link, float *values, size_t length) {
  communicator *self = of(link);
  TRY(communicator_begin(self));
  int result = self->nccl.allreduce(values, values, length, NCCL_FLOAT32, NCCL_SUM, self->comm,
                                    self->stream);
  return communicator_end(self, "ncclAllReduce", result);
}

static halay_status nccl_reduce_scatter(gpu_link *link, float *parts, size_t length_each) {
  communicator *self = of(link);
  TRY(communicator_begin(self));
  int result = self->nccl.reduce_scatter(parts, parts + own_rank(self) * length_each, length_each,
                                         NCCL_FLOAT32, NCCL_SUM, self->comm, self->stream);
  return communicator_end(self, "ncclReduceScatter", result);
}

static int post_exchanges(const communicator *self, const parcel *parcels) {
  const set_layout *layout = set_layout_of(self->set);
  int result = NCCL_SUCCESS;
  for (int peer = 0; peer < layout->size && result == NCCL_SUCCESS; peer++) {
    if (peer == layout->rank) continue;
    const parcel *one = &parcels[peer];
    result =
        self->nccl.send(one->from, one->from_bytes, NCCL_BYTES, peer, self->comm, self->stream);
    if (result == NCCL_SUCCESS)
      result =
          self->nccl.receive(one->to, one->to_bytes, NCCL_BYTES, peer, self->comm, self->stream);
  }
  return result;
}

static halay_status nccl_exchange(gpu_link *link, const parcel *parcels) {
  communicator *self = of(link);
  TRY(communicator_begin(self));
  int result = self->nccl.group_start();
  if (result == NCCL_SUCCESS) result = close_group(self, post_exchanges(self, parcels));
  return communicator_end(self, "a group of ncclSend and ncclRecv", result);
}

static halay_status nccl_check(gpu_link *link) { return communicator_check(of(link)); }
static void nccl_stop(gpu_link *link) { communicator_abort(of(link)); }

static void nccl_destroy(gpu_link *link) {
  communicator_close(of(link));
  free(link);
}

halay_status nccl_link_create(gpu *owner, process_set *set, double timeout_seconds,
                              gpu_link **link) {
  nccl_link *made = calloc(1, sizeof *made);
  if (!made) return agree_on_outcome(set, OUT_OF_MEMORY("the link between GPUs"));
  made->base = (gpu_link){.kind = TRANSPORT_NCCL,
                          .only_queues = true,
                          .broadcast = nccl_broadcast,
                          .allgather = nccl_allgather,
                          .exchange = nccl_exchange,
                          .allreduce = nccl_allreduce,
                          .reduce_scatter = nccl_reduce_scatter,
                          .check = nccl_check,
                          .stop = nccl_stop,
                          .destroy = nccl_destroy};
  *link = &made->base;
  halay_status status = communicator_open(&made->shared, owner, set, timeout_seconds);
  made->base.stream = made->shared.stream;
  return status;
}
