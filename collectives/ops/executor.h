/* What a process set moves and combines tensors with, on the host or on GPUs. Each is made when it
 * is first needed. On a GPU all its calls only queue work. */
#ifndef HALAY_COLLECTIVES_OPS_EXECUTOR_H
#define HALAY_COLLECTIVES_OPS_EXECUTOR_H

#include "collectives/engine/handle.h"
#include "collectives/transport/gpu/transport.h"
#include "collectives/transport/host/transports.h"

typedef struct op_executor {
  communicator *comm;
  int rank, ranks;
  bool is_ready;

  host_transport *host_transport; /* the host's */
  gpu_context *gpu;               /* these three are a GPU's */
  gpu_transport *gpu_transport;
  stream_handle stream;

  char *packed, *inbox; /* each of scratch_bytes; only a GPU has the first */
  size_t scratch_bytes;

  /* Working room in host memory, for each rank and one more. */
  sendrecv *sendrecvs;
  shard_pointers pointers, shifted;
  size_t *cuts; /* for each transfer slot */
} op_executor;

typedef struct op_executors {
  transports transports;
  op_executor on_host, on_gpu;
} op_executors;

halay_status op_executors_init(op_executors *self, communicator *comm, const settings *chosen);
/* Both are collective. With a NULL `gpu`, op_executors_get gives the host's fabric. */
halay_status op_executors_get(op_executors *self, gpu_context *gpu, op_executor **result);
void op_executors_free(op_executors *self);

halay_status executor_convert(op_executor *self, const formula *how, const segment *segments,
                              size_t count);
halay_status executor_copy(op_executor *self, void *to, const void *from, size_t bytes);
halay_status executor_reduce(op_executor *self, const formula *how, stack sources, void *to);

/* Collective. The first delivers self->parcels, this rank's own included. */
halay_status executor_exchange(op_executor *self);
halay_status executor_broadcast(op_executor *self, void *memory, size_t bytes, int root);

/* The whole reduction, from the tensors' type to the same. */
static inline formula reduction_formula(const op_spec *spec, int ranks) {
  return (formula){(halay_reduction)spec->reduction,
                   (halay_dtype)spec->dtype,
                   (halay_dtype)spec->dtype,
                   spec->reduction == HALAY_AVERAGE ? ranks : 1,
                   spec->prescale,
                   spec->postscale};
}

#endif
