/* What a process set needs to run named collectives on the host, or on GPUs: a
 * transport, kernels and scratch memory. On GPUs the calls only queue work. */
#pragma once

#include "collectives/engine/handle.h"
#include "collectives/transport/gpu/gpu_context.h"
#include "collectives/transport/host/transports.h"

typedef struct op_resources {
  communicator *comm;
  int rank, ranks;
  bool is_ready;

  host_transport *host_transport; /* NULL on GPUs */
  gpu_context *gpu;               /* this and the next two are NULL in the host's */
  gpu_transport *gpu_transport;
  stream_handle stream;

  char *inbox; /* has scratch_bytes */
  size_t scratch_bytes;

  /* These lie in host memory, with an entry for each rank and one more. */
  sendrecv *sendrecvs;
  shard_pointers pointers, shifted;
  size_t *cuts; /* for each transfer in flight */
} op_resources;

/* Start from zeros, and call transports_init. */
typedef struct op_resources_by_device {
  transports transports;
  op_resources on_host, on_gpu;
} op_resources_by_device;

/* Both are collective. Resources are set up on first use. A NULL `gpu` asks for the host's. */
halay_status op_resources_get(op_resources_by_device *self, gpu_context *gpu,
                              op_resources **result);
void op_resources_free(op_resources_by_device *self);

halay_status op_convert(op_resources *self, const reduce_spec *how, const segment *segments,
                        size_t count);

/* Describes the operation's reduction, with a result of the tensors' own type. */
static inline reduce_spec reduce_spec_of(const op_spec *spec, int ranks) {
  return (reduce_spec){(halay_reduction)spec->reduction,
                       (halay_dtype)spec->dtype,
                       (halay_dtype)spec->dtype,
                       spec->reduction == HALAY_AVERAGE ? ranks : 1,
                       spec->prescale,
                       spec->postscale};
}
