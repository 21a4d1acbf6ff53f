#include "collectives/transport/gpu/fixed_order_sum.h"

#include "core/device/dtype.h"

halay_status fixed_order_exchange(const shard_exchange *self) {
  size_t bytes = self->shard_bytes;
  for (size_t rank = 0; rank < (size_t)self->topology->size; rank++)
    self->sendrecvs[rank] =
        (sendrecv){self->shards + rank * bytes, bytes, self->inbox + rank * bytes, bytes};
  return self->transport->exchange(self->transport, self->sendrecvs);
}

halay_status fixed_order_reduce(const shard_exchange *self, const reduce_spec *how, void *to,
                                stream_handle stream) {
  backend *kernels = self->gpu->kernels;
  size_t bytes = self->shard_bytes;
  size_t own = (size_t)self->topology->rank * bytes;
  reduce_spec copy = plain_copy(HALAY_U8);
  TRY(kernels->convert(kernels, &copy, &(segment){self->shards + own, self->inbox + own, bytes}, 1,
                       stream));
  strided_sources copies = {self->inbox, bytes, bytes / dtype_bytes(how->from),
                            self->topology->size};
  return kernels->reduce(kernels, how, copies, to, stream);
}
