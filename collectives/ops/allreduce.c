#include "collectives/ops/allreduce.h"

#include "collectives/ops/host_allreduce.h"
#include "collectives/transport/gpu/fixed_order_sum.h"
#include "core/device/dtype.h"
#include "core/util.h"

static halay_status reduce_in_fixed_order(const fusion *self, size_t length) {
  op_resources *ops = self->ops;
  gpu_transport *transport = ops->gpu_transport;
  char *packed = ops->gpu->packed;
  size_t shard =
      round_up(divide_up(length * self->wire_width, (size_t)ops->ranks), DEVICE_ALIGNMENT);
  shard_exchange shards = {.gpu = ops->gpu,
                           .transport = transport,
                           .topology = &ops->comm->topology,
                           .sendrecvs = ops->sendrecvs,
                           .shards = packed,
                           .inbox = ops->inbox,
                           .shard_bytes = shard};
  TRY(fixed_order_exchange(&shards));
  TRY(fixed_order_reduce(&shards, &self->reducing, packed + (size_t)ops->rank * shard,
                         ops->stream));
  return transport->allgather(transport, &(span){packed, (size_t)ops->ranks * shard}, 1);
}

/* A single tensor is summed in its output, which saves two passes through the scratch. */
static halay_status sum_one_tensor(const fusion *self) {
  op_resources *ops = self->ops;
  const segment *tensor = &self->tensors[0];
  TRY(op_convert(ops, &self->packing, tensor, 1));
  TRY(ops->gpu_transport->allreduce(ops->gpu_transport, tensor->to, tensor->length,
                                    self->reducing.from));
  return op_convert(ops, &self->unpacking, &(segment){tensor->to, tensor->to, tensor->length}, 1);
}

/* Halay's own kernel reduces unless NCCL's sum will do. NCCL rounds a 16-bit sum at every hop,
 * drops a NaN from a minimum or a maximum, and lacks some of the types. */
static halay_status allreduce_on_gpu(fusion *self, bool has_joined_ranks) {
  op_resources *ops = self->ops;
  gpu_transport *transport = ops->gpu_transport;
  if (self->uses_nccl_sum) {
    self->packing.prescale *= self->reducing.prescale;
    self->unpacking.divisor = self->reducing.divisor;
    self->unpacking.postscale *= self->reducing.postscale;
  }
  bool is_one_tensor = self->length == fusion_padded(self, self->tensors[0].length);
  /* Summing in the output needs every rank to have one, and a joined rank has none. */
  if (self->uses_nccl_sum && self->length > 0 && is_one_tensor && !has_joined_ranks &&
      self->packing.from == self->packing.to)
    return sum_one_tensor(self);

  /* NCCL's sum can fill the scratch, but Halay's needs room to round each rank's shard up. */
  size_t spare = self->uses_nccl_sum ? 0 : (size_t)ops->ranks * DEVICE_ALIGNMENT;
  size_t chunk_length = (ops->scratch_bytes - spare) / GPU_ACCESS_BYTES * self->alignment;
  char *packed = ops->gpu->packed;
  cursor packing = {0};
  cursor unpacking = {0};
  for (size_t first = 0; first < self->length; first += chunk_length) {
    size_t end = min_size(first + chunk_length, self->length);
    TRY(fusion_pack(self, &packing, first, end, packed));
    TRY(self->uses_nccl_sum
            ? transport->allreduce(transport, packed, end - first, self->reducing.from)
            : reduce_in_fixed_order(self, end - first));
    TRY(fusion_unpack(self, &unpacking, first, end, packed));
  }
  return HALAY_OK;
}

halay_status run_allreduce(op_resources *ops, const op_spec *spec, const segment *tensors,
                           size_t count, bool has_joined_ranks) {
  fusion self = {.ops = ops, .tensors = tensors, .reducing = reduce_spec_of(spec, ops->ranks)};
  self.packing = self.unpacking = plain_copy(self.reducing.from);
  /* The scale factors exist to keep values in range, so they apply outside the 16-bit type. */
  if (spec->compression != HALAY_COMPRESS_NONE) {
    halay_dtype wire = spec->compression == HALAY_COMPRESS_F16 ? HALAY_F16 : HALAY_BF16;
    self.packing.to = self.reducing.from = self.reducing.to = self.unpacking.from = wire;
    self.packing.prescale = spec->prescale;
    self.unpacking.postscale = spec->postscale;
    self.reducing.prescale = self.reducing.postscale = 1;
  }
  bool is_float_sum =
      compute_type_of(&self.reducing) == COMPUTE_IN_FLOAT && spec->reduction <= HALAY_AVERAGE;
  self.uses_nccl_sum = is_float_sum && ops->gpu_transport &&
                       uses_nccl_sum(ops->gpu_transport, &ops->comm->topology, self.reducing.from);
  /* NCCL rounds a 16-bit sum at every hop, which only `compression` permits. */
  if (self.uses_nccl_sum && spec->compression == HALAY_COMPRESS_NONE)
    self.packing.to = self.reducing.from = self.reducing.to = self.unpacking.from = HALAY_F32;
  self.wire_width = dtype_bytes(self.reducing.from);
  self.alignment = ops->gpu_transport ? GPU_ACCESS_BYTES / self.wire_width : 1;
  for (size_t i = 0; i < count; i++) self.length += fusion_padded(&self, tensors[i].length);
  return ops->gpu_transport ? allreduce_on_gpu(&self, has_joined_ranks) : allreduce_on_host(&self);
}
