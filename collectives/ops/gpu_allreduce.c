/* An allreduce on GPUs: the link's own sum, or an exchange and Halay's kernel. NCCL would round
 * 16-bit sums at every hop, drop a NaN from a least or a greatest, and lacks some of the types. */
#include "collectives/ops/fusion.h"

#include "collectives/transport/gpu/fixed_order_sum.h"
#include "core/util.h"

static halay_status reduce_in_fixed_order(const fusion *self, size_t length) {
  op_executor *executor = self->executor;
  size_t shard =
      round_up(divide_up(length * self->wire_width, (size_t)executor->ranks), DEVICE_ALIGNMENT);
  shard_exchange shards = {executor->gpu,
                           executor->gpu_transport,
                           comm_topology_of(executor->comm),
                           executor->sendrecvs,
                           executor->packed,
                           executor->inbox,
                           shard};
  TRY(fixed_order_exchange(&shards));
  TRY(fixed_order_reduce(&shards, &self->reducing,
                         executor->packed + (size_t)executor->rank * shard, executor->stream));
  return executor->gpu_transport->allgather(
      executor->gpu_transport, &(span){executor->packed, (size_t)executor->ranks * shard}, 1);
}

/* In the output itself, with no pass through the scratch. */
static halay_status sum_one_tensor(const fusion *self) {
  op_executor *executor = self->executor;
  const segment *tensor = &self->tensors[0];
  TRY(executor_convert(executor, &self->packing, tensor, 1));
  TRY(executor->gpu_transport->allreduce(executor->gpu_transport, tensor->to, tensor->length,
                                         self->reducing.from));
  return executor_convert(executor, &self->unpacking,
                          &(segment){tensor->to, tensor->to, tensor->length}, 1);
}

halay_status allreduce_on_gpu(fusion *self) {
  op_executor *executor = self->executor;
  gpu_transport *transport = executor->gpu_transport;
  if (self->uses_nccl_sum) {
    self->packing.prescale *= self->reducing.prescale;
    self->unpacking.divisor = self->reducing.divisor;
    self->unpacking.postscale *= self->reducing.postscale;
  }
  bool is_one_tensor = self->length == fusion_padded(self, self->tensors[0].length);
  if (self->uses_nccl_sum && self->length > 0 && is_one_tensor && self->has_no_joined_ranks &&
      self->packing.from == self->packing.to)
    return sum_one_tensor(self);

  /* The link's sum fills the scratch; an exchange rounds each rank's shard up. */
  size_t spare = self->uses_nccl_sum ? 0 : (size_t)executor->ranks * DEVICE_ALIGNMENT;
  size_t chunk_length = (executor->scratch_bytes - spare) / GPU_ACCESS_BYTES * self->alignment;
  cursor packing = {0};
  cursor unpacking = {0};
  for (size_t first = 0; first < self->length; first += chunk_length) {
    size_t end = min_size(first + chunk_length, self->length);
    TRY(fusion_pack(self, &packing, first, end, executor->packed));
    TRY(self->uses_nccl_sum
            ? transport->allreduce(transport, executor->packed, end - first, self->reducing.from)
            : reduce_in_fixed_order(self, end - first));
    TRY(fusion_unpack(self, &unpacking, first, end, executor->packed));
  }
  return HALAY_OK;
}
