/* GPU memory over NCCL. */
#include "collectives/comm/call_check.h"
#include "collectives/transport/gpu/nccl_communicator.h"
#include "collectives/transport/gpu/transport.h"
#include "core/device/dtype.h"
#include "core/util.h"

#include <stdlib.h>

typedef struct nccl_link {
  gpu_link base;
  communicator shared;
  watchdog *watchdog;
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

static int post_allgathers(const communicator *self, const span *spans, size_t count) {
  int result = NCCL_SUCCESS;
  for (const span *one = spans; one < spans + count && result == NCCL_SUCCESS; one++) {
    size_t each = one->bytes / (size_t)set_layout_of(self->set)->size;
    result = self->nccl.allgather((char *)one->memory + own_rank(self) * each, one->memory, each,
                                  NCCL_BYTES, self->comm, self->stream);
  }
  return result;
}

static halay_status nccl_allgather(gpu_link *link, const span *spans, size_t count) {
  communicator *self = of(link);
  TRY(communicator_begin(self));
  int result = self->nccl.group_start();
  if (result == NCCL_SUCCESS) result = close_group(self, post_allgathers(self, spans, count));
  return communicator_end(self, "ncclAllGather", result);
}

static const int nccl_types[] = {
    [HALAY_F32] = NCCL_FLOAT32, [HALAY_F16] = NCCL_FLOAT16, [HALAY_BF16] = NCCL_BFLOAT16};

static halay_status nccl_allreduce(gpu_link *link, void *values, size_t length, halay_dtype type) {
  communicator *self = of(link);
  TRY(communicator_begin(self));
  int result = self->nccl.allreduce(values, values, length, nccl_types[type], NCCL_SUM, self->comm,
                                    self->stream);
  return communicator_end(self, "ncclAllReduce", result);
}

static halay_status nccl_reduce_scatter(gpu_link *link, void *parts, size_t length_each,
                                        halay_dtype type) {
  communicator *self = of(link);
  char *own = (char *)parts + own_rank(self) * length_each * dtype_bytes(type);
  TRY(communicator_begin(self));
  int result = self->nccl.reduce_scatter(parts, own, length_each, nccl_types[type], NCCL_SUM,
                                         self->comm, self->stream);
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

static void nccl_destroy(gpu_link *link) {
  communicator_disconnect(of(link));
  watchdog_remove(((nccl_link *)link)->watchdog, of(link));
  communicator_free(of(link));
  free(link);
}

/* NCCL allocates its buffers at the first call of each kind, which could come when a framework
 * holds all the GPU's memory. So each kind is called now. Sends and receives take buffers for every
 * pair of ranks, and are left out where sums do without them. */
static halay_status warm_up(gpu_link *link, gpu *owner, parcel *parcels) {
  const set_layout *layout = set_layout_of(of(link)->set);
  size_t ranks = (size_t)layout->size;
  size_t each = round_up(divide_up(64 * KIB, ranks), DEVICE_ALIGNMENT);
  span all = {owner->packed, ranks * each};
  TRY(gpu_turn_to(owner, link));
  TRY(owner->device->base.zero(&owner->device->base, all.memory, all.bytes, link->stream));
  TRY(nccl_allreduce(link, all.memory, all.bytes / sizeof(float), HALAY_F32));
  TRY(nccl_reduce_scatter(link, all.memory, each / sizeof(float), HALAY_F32));
  TRY(nccl_allgather(link, &all, 1));
  TRY(nccl_broadcast(link, &all, 1, 0));
  for (size_t peer = 0; peer < ranks; peer++)
    parcels[peer] = (parcel){owner->packed + peer * each, each, owner->inbox + peer * each, each};
  if (!link_prefers_nccl_sum(link, layout)) TRY(nccl_exchange(link, parcels));
  return link_finish(owner, link);
}

static halay_status create_locally(gpu *owner, process_set *set, gpu_link **link) {
  nccl_link *made = calloc(1, sizeof *made);
  if (!made) return OUT_OF_MEMORY("the link between GPUs");
  made->base = (gpu_link){.kind = TRANSPORT_NCCL,
                          .only_queues = true,
                          .broadcast = nccl_broadcast,
                          .allgather = nccl_allgather,
                          .exchange = nccl_exchange,
                          .allreduce = nccl_allreduce,
                          .reduce_scatter = nccl_reduce_scatter,
                          .destroy = nccl_destroy};
  made->watchdog = owner->watchdog;
  *link = &made->base;
  TRY(communicator_init(&made->shared, owner->device, set));
  made->base.stream = made->shared.stream;
  TRY(owner->device->create_event(owner->device, &made->base.marker));
  return watchdog_add(owner->watchdog, &made->shared);
}

halay_status nccl_link_create(gpu *owner, process_set *set, gpu_link **link) {
  parcel *parcels = calloc((size_t)set_layout_of(set)->size, sizeof *parcels);
  halay_status status = agree_on_outcome(set, parcels ? create_locally(owner, set, link)
                                                      : OUT_OF_MEMORY("the link between GPUs"));
  if (status == HALAY_OK) status = communicator_connect(of(*link));
  if (status == HALAY_OK) status = warm_up(*link, owner, parcels);
  free(parcels);
  return status;
}
