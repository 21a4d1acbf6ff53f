#include "collectives/transport/gpu/nccl_transport.h"

#include "collectives/comm/call_check.h"
#include "core/device/dtype.h"
#include "core/util.h"

#include <stdlib.h>

typedef struct nccl_transport {
  gpu_transport base;
  nccl_communicator nccl_comm;
  watchdog *watchdog;
  sendrecv sendrecvs[]; /* one for each rank, for warm_up */
} nccl_transport;

static nccl_communicator *nccl_comm_of(gpu_transport *transport) {
  return &((nccl_transport *)transport)->nccl_comm;
}

/* `opening` is ncclGroupStart's result. An open group must be closed even if posting failed. */
static halay_status end_group(nccl_communicator *self, const char *what, int opening, int posting) {
  int closing = opening == NCCL_SUCCESS ? self->nccl.group_end() : opening;
  return nccl_comm_end(self, what, posting == NCCL_SUCCESS ? closing : posting);
}

static halay_status nccl_broadcast(gpu_transport *transport, const span *spans, size_t count,
                                   int root) {
  nccl_communicator *self = nccl_comm_of(transport);
  TRY(nccl_comm_begin(self));
  int opening = self->nccl.group_start();
  int result = opening;
  for (const span *one = spans; one < spans + count && result == NCCL_SUCCESS; one++)
    result = self->nccl.broadcast(one->memory, one->memory, one->bytes, NCCL_BYTES, root,
                                  self->handle, self->stream);
  return end_group(self, "ncclBroadcast", opening, result);
}

static halay_status nccl_allgather(gpu_transport *transport, const span *spans, size_t count) {
  nccl_communicator *self = nccl_comm_of(transport);
  TRY(nccl_comm_begin(self));
  int opening = self->nccl.group_start();
  int result = opening;
  for (const span *one = spans; one < spans + count && result == NCCL_SUCCESS; one++) {
    size_t each = one->bytes / (size_t)self->comm->topology.size;
    result = self->nccl.allgather((char *)one->memory + (size_t)self->comm->topology.rank * each,
                                  one->memory, each, NCCL_BYTES, self->handle, self->stream);
  }
  return end_group(self, "ncclAllGather", opening, result);
}

static const int nccl_types[] = {
    [HALAY_F32] = NCCL_FLOAT32, [HALAY_F16] = NCCL_FLOAT16, [HALAY_BF16] = NCCL_BFLOAT16};

static halay_status nccl_allreduce(gpu_transport *transport, void *values, size_t length,
                                   halay_dtype type) {
  nccl_communicator *self = nccl_comm_of(transport);
  TRY(nccl_comm_begin(self));
  int result = self->nccl.allreduce(values, values, length, nccl_types[type], NCCL_SUM,
                                    self->handle, self->stream);
  return nccl_comm_end(self, "ncclAllReduce", result);
}

static halay_status nccl_reduce_scatter(gpu_transport *transport, void *parts, size_t length_each,
                                        halay_dtype type) {
  nccl_communicator *self = nccl_comm_of(transport);
  char *own = (char *)parts + (size_t)self->comm->topology.rank * length_each * dtype_bytes(type);
  TRY(nccl_comm_begin(self));
  int result = self->nccl.reduce_scatter(parts, own, length_each, nccl_types[type], NCCL_SUM,
                                         self->handle, self->stream);
  return nccl_comm_end(self, "ncclReduceScatter", result);
}

/* NCCL allocates buffers for each pair of ranks that has a message, even an empty one. So only
 * neighbours in a ring post empty messages, which keeps every rank's group from being empty. */
static halay_status nccl_exchange(gpu_transport *transport, const sendrecv *sendrecvs) {
  nccl_communicator *self = nccl_comm_of(transport);
  const comm_topology *topology = &self->comm->topology;
  TRY(nccl_comm_begin(self));
  int opening = self->nccl.group_start();
  int result = opening;
  for (int peer = 0; peer < topology->size && result == NCCL_SUCCESS; peer++) {
    if (peer == topology->rank) continue;
    const sendrecv *one = &sendrecvs[peer];
    if (one->from_bytes > 0 || peer == rank_after(topology, topology->rank, 1))
      result =
          self->nccl.send(one->from, one->from_bytes, NCCL_BYTES, peer, self->handle, self->stream);
    if (result == NCCL_SUCCESS &&
        (one->to_bytes > 0 || peer == rank_after(topology, topology->rank, -1)))
      result =
          self->nccl.receive(one->to, one->to_bytes, NCCL_BYTES, peer, self->handle, self->stream);
  }
  return end_group(self, "a group of ncclSend and ncclRecv", opening, result);
}

static void nccl_destroy(gpu_transport *transport) {
  nccl_comm_disconnect(nccl_comm_of(transport));
  watchdog_remove(((nccl_transport *)transport)->watchdog, nccl_comm_of(transport));
  nccl_comm_free(nccl_comm_of(transport));
  free(transport);
}

/* NCCL allocates its buffers at the first call of each kind, which could come when a framework
 * holds all the GPU's memory. So each kind is called now. Sends and receives take buffers for every
 * pair of ranks, so they are left out if the sums will not use them. */
static halay_status warm_up(gpu_transport *transport, gpu_context *gpu) {
  const comm_topology *topology = &nccl_comm_of(transport)->comm->topology;
  sendrecv *sendrecvs = ((nccl_transport *)transport)->sendrecvs;
  size_t ranks = (size_t)topology->size;
  size_t each = round_up(divide_up(64 * KIB, ranks), DEVICE_ALIGNMENT);
  span all = {gpu->packed, ranks * each};
  TRY(gpu_switch_transport(gpu, transport));
  TRY(gpu->device->base.zero(&gpu->device->base, all.memory, all.bytes, transport->stream));
  TRY(nccl_allreduce(transport, all.memory, all.bytes / sizeof(float), HALAY_F32));
  TRY(nccl_reduce_scatter(transport, all.memory, each / sizeof(float), HALAY_F32));
  TRY(nccl_allgather(transport, &all, 1));
  TRY(nccl_broadcast(transport, &all, 1, 0));
  for (size_t peer = 0; peer < ranks; peer++)
    sendrecvs[peer] =
        (sendrecv){gpu->packed + peer * each, each, gpu->received + peer * each, each};
  if (!is_exchange_too_costly(transport, topology)) TRY(nccl_exchange(transport, sendrecvs));
  return gpu_transport_finish(gpu, transport);
}

static halay_status create_locally(gpu_context *gpu, communicator *comm,
                                   gpu_transport **transport) {
  nccl_transport *made = calloc(1, sizeof *made + (size_t)comm->topology.size * sizeof(sendrecv));
  if (!made) return OUT_OF_MEMORY("the GPU transport");
  made->base = (gpu_transport){.kind = TRANSPORT_NCCL,
                               .only_queues = true,
                               .broadcast = nccl_broadcast,
                               .allgather = nccl_allgather,
                               .exchange = nccl_exchange,
                               .allreduce = nccl_allreduce,
                               .reduce_scatter = nccl_reduce_scatter,
                               .destroy = nccl_destroy};
  made->watchdog = gpu->watchdog;
  *transport = &made->base;
  TRY(nccl_comm_init(&made->nccl_comm, gpu->device, comm));
  made->base.stream = made->nccl_comm.stream;
  TRY(gpu->device->create_event(gpu->device, &made->base.marker));
  return watchdog_add(gpu->watchdog, &made->nccl_comm);
}

halay_status nccl_transport_create(gpu_context *gpu, communicator *comm,
                                   gpu_transport **transport) {
  TRY(share_status(comm, create_locally(gpu, comm, transport)));
  TRY(nccl_comm_connect(nccl_comm_of(*transport)));
  return warm_up(*transport, gpu);
}
