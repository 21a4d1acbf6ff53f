/* An allreduce on GPUs: the link's own sum, or an exchange and Halay's kernel. NCCL would round
 * 16-bit sums at every hop, drop a NaN from a least or a greatest, and lacks some of the types. */
#include "collectives/ops/fusion.h"

#include "core/util.h"

static halay_status reduce_in_fixed_order(const fusion *self, size_t length) {
  fabric *medium = self->medium;
  size_t shard =
      round_up(divide_up(length * self->wire_width, (size_t)medium->ranks), DEVICE_ALIGNMENT);
  for (size_t rank = 0; rank < (size_t)medium->ranks; rank++)
    medium->parcels[rank] =
        (parcel){medium->packed + rank * shard, shard, medium->inbox + rank * shard, shard};
  TRY(fabric_exchange(medium));
  stack copies = {medium->inbox, shard, shard / self->wire_width, medium->ranks};
  TRY(fabric_reduce(medium, &self->reducing, copies,
                    medium->packed + (size_t)medium->rank * shard));
  return medium->link->allgather(medium->link,
                                 &(span){medium->packed, (size_t)medium->ranks * shard}, 1);
}

/* In the output itself, with no pass through the scratch. */
static halay_status sum_one_tensor(const fusion *self) {
  fabric *medium = self->medium;
  const segment *tensor = &self->tensors[0];
  TRY(fabric_convert(medium, &self->packing, tensor, 1));
  TRY(medium->link->allreduce(medium->link, tensor->to, tensor->length, self->reducing.from));
  return fabric_convert(medium, &self->unpacking,
                        &(segment){tensor->to, tensor->to, tensor->length}, 1);
}

halay_status allreduce_on_gpu(fusion *self) {
  fabric *medium = self->medium;
  gpu_link *link = medium->link;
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
  size_t spare = self->uses_nccl_sum ? 0 : (size_t)medium->ranks * DEVICE_ALIGNMENT;
  size_t chunk_length = (medium->scratch_bytes - spare) / GPU_ACCESS_BYTES * self->alignment;
  cursor packing = {0};
  cursor unpacking = {0};
  for (size_t first = 0; first < self->length; first += chunk_length) {
    size_t end = min_size(first + chunk_length, self->length);
    TRY(fusion_pack(self, &packing, first, end, medium->packed));
    TRY(self->uses_nccl_sum
            ? link->allreduce(link, medium->packed, end - first, self->reducing.from)
            : reduce_in_fixed_order(self, end - first));
    TRY(fusion_unpack(self, &unpacking, first, end, medium->packed));
  }
  return HALAY_OK;
}
