#include "collectives/ops/resources.h"

#include "collectives/comm/call_check.h"
#include "collectives/transport/gpu/connect.h"
#include "core/util.h"
#include "kernels/cpu/reduce.h"

#include <stdlib.h>

/* The host's scratch is small enough to stay in a processor's cache. */
#define HOST_SCRATCH_BYTES (1 * MIB)
#define MIN_SCRATCH_BYTES_A_RANK (4 * KIB)

static void free_room(op_resources *self) {
  if (!self->gpu) host_allocator.release(&host_allocator, self->inbox, self->scratch_bytes);
  free(self->sendrecvs);
  free(self->pointers.sources);
  free(self->cuts);
  *self = (op_resources){.gpu = self->gpu, .gpu_transport = self->gpu_transport};
}

void op_resources_free(op_resources_by_device *self) {
  gpu_context *gpu = self->on_gpu.gpu;
  gpu_transport *transport = self->on_gpu.gpu_transport;
  if (transport && transport != gpu->transport && gpu_transport_finish(gpu, transport) == HALAY_OK)
    gpu_close_transport(gpu, transport);
  free_room(&self->on_gpu);
  free_room(&self->on_host);
  transports_destroy(&self->transports);
}

static halay_status make_room(op_resources *self) {
  size_t entries = (size_t)self->ranks + 1;
  self->sendrecvs = calloc(entries, sizeof *self->sendrecvs);
  self->cuts = calloc(MAX_IN_FLIGHT * entries, sizeof *self->cuts);
  void **lists = calloc(4 * entries, sizeof(void *));
  self->pointers.sources = (const void **)lists;
  if (!self->sendrecvs || !self->cuts || !lists) return OUT_OF_MEMORY("named collectives");
  self->pointers.destinations = lists + entries;
  self->shifted = (shard_pointers){.sources = (const void **)lists + 2 * entries,
                                   .destinations = lists + 3 * entries};
  if (self->gpu) {
    self->inbox = self->gpu->received;
    self->scratch_bytes = self->gpu->scratch_bytes;
    return HALAY_OK;
  }
  self->scratch_bytes = max_size(HOST_SCRATCH_BYTES, entries * MIN_SCRATCH_BYTES_A_RANK);
  TRY(host_allocator.allocate(&host_allocator, self->scratch_bytes, "named collectives",
                              (void **)&self->inbox));
  if (!self->host_transport->reserve) return HALAY_OK;
  const double *shares = self->comm->topology.shares + self->rank;
  /* The extra room allows for rounding each end of a shard to a cache line, when a host's partial
   * sums are up to eight times as wide as the elements. */
  size_t own_bytes =
      (size_t)((double)self->host_transport->staging_bytes * (shares[1] - shares[0]));
  return self->host_transport->reserve(self->host_transport, round_up(own_bytes, DEVICE_ALIGNMENT) +
                                                                 16 * DEVICE_ALIGNMENT);
}

static halay_status connect_transport(op_resources_by_device *self, op_resources *one) {
  if (one == &self->on_host)
    return transports_place(&self->transports, (placement){.stages = true}, &one->host_transport);
  if (!one->gpu_transport && one->comm == one->gpu->comm) {
    TRY(gpu_connect(one->gpu));
    one->gpu_transport = one->gpu->transport;
  }
  if (!one->gpu_transport) TRY(gpu_open_transport(one->gpu, one->comm, &one->gpu_transport));
  one->stream = one->gpu_transport->stream;
  return HALAY_OK;
}

halay_status op_resources_get(op_resources_by_device *self, gpu_context *gpu,
                              op_resources **result) {
  op_resources *one = *result = gpu ? &self->on_gpu : &self->on_host;
  if (!one->is_ready) {
    one->comm = self->transports.comm;
    one->rank = one->comm->topology.rank;
    one->ranks = one->comm->topology.size;
    one->gpu = gpu;
    TRY(connect_transport(self, one));
    halay_status status = share_status(one->comm, make_room(one));
    if (status != HALAY_OK && !comm_is_broken(one->comm)) free_room(one);
    TRY(status);
    one->is_ready = true;
  }
  return gpu ? gpu_switch_transport(gpu, one->gpu_transport) : HALAY_OK;
}

halay_status op_convert(op_resources *self, const reduce_spec *how, const segment *segments,
                        size_t count) {
  if (self->gpu_transport)
    return self->gpu->kernels->convert(self->gpu->kernels, how, segments, count, self->stream);
  cpu_convert(how, segments, count);
  return HALAY_OK;
}
