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

static halay_status nccl_broadcast(gpu_link *link, void *memory, size_t bytes, int root) {
  communicator *self = of(link);
  if (bytes == 0) return HALAY_OK;
  TRY(communicator_begin(self));
  int result =
      self->nccl.broadcast(memory, memory, bytes, NCCL_BYTES, root, self->comm, self->stream);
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

static int post_exchanges(const communicator *self, const char *from, char *to, size_t bytes_each) {
  const set_layout *layout = set_layout_of(self->set);
  int result = NCCL_SUCCESS;
  for (int peer = 0; peer < layout->size && result == NCCL_SUCCESS; peer++) {
    if (peer == layout->rank) continue;
    size_t at = (size_t)peer * bytes_each;
    result = self->nccl.send(from + at, bytes_each, NCCL_BYTES, peer, self->comm, self->stream);
    if (result == NCCL_SUCCESS)
      result = self->nccl.receive(to + at, bytes_each, NCCL_BYTES, peer, self->comm, self->stream);
  }
  return result;
}

static halay_status nccl_alltoall(gpu_link *link, const void *from, void *to, size_t bytes_each) {
  communicator *self = of(link);
  TRY(communicator_begin(self));
  int result = self->nccl.group_start();
  if (result == NCCL_SUCCESS) {
    int posting = post_exchanges(self, from, to, bytes_each);
    result = self->nccl.group_end();
    if (posting != NCCL_SUCCESS) result = posting;
  }
  return communicator_end(self, "a group of ncclSend and ncclRecv", result);
}

static halay_status nccl_check(gpu_link *link) { return communicator_check(of(link)); }
static void nccl_stop(gpu_link *link) { communicator_abort(of(link)); }

static void nccl_destroy(gpu_link *link) {
  communicator_close(of(link));
  free(link);
}

halay_status nccl_link_create(gpu *owner, double timeout_seconds) {
  nccl_link *made = calloc(1, sizeof *made);
  if (!made) return agree_on_outcome(owner->set, OUT_OF_MEMORY("the link between GPUs"));
  made->base = (gpu_link){.kind = TRANSPORT_NCCL,
                          .only_queues = true,
                          .broadcast = nccl_broadcast,
                          .allgather = nccl_allgather,
                          .alltoall = nccl_alltoall,
                          .allreduce = nccl_allreduce,
                          .reduce_scatter = nccl_reduce_scatter,
                          .check = nccl_check,
                          .stop = nccl_stop,
                          .destroy = nccl_destroy};
  owner->link = &made->base;
  halay_status status = communicator_open(&made->shared, owner, timeout_seconds);
  made->base.stream = made->shared.stream;
  return status;
}
