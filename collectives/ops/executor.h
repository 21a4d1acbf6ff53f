/* What a process set moves and combines tensors with, on the host or on GPUs. Each is made when it
 * is first needed. On a GPU all its calls only queue work. */
#ifndef HALAY_COLLECTIVES_OPS_EXECUTOR_H
#define HALAY_COLLECTIVES_OPS_EXECUTOR_H

#include "collectives/transport/gpu/transport.h"
#include "collectives/transport/host/transports.h"

typedef struct fabric {
  process_set *set;
  int rank, ranks;
  bool is_ready;

  transport *carrier; /* the host's */
  gpu *gpu;           /* these three are a GPU's */
  gpu_link *link;
  stream_handle stream;

  char *packed, *inbox; /* each of scratch_bytes; only a GPU has the first */
  size_t scratch_bytes;

  /* Working room in host memory, for each rank and one more. */
  parcel *parcels;
  shard_pointers pointers, shifted;
  size_t *cuts; /* for each transfer slot */
} fabric;

typedef struct fabrics {
  transports transports;
  fabric on_host, on_gpu;
} fabrics;

halay_status fabrics_init(fabrics *self, process_set *set, const settings *chosen);
/* Both are collective. With a NULL `card`, fabrics_get gives the host's fabric. */
halay_status fabrics_get(fabrics *self, gpu *card, fabric **result);
void fabrics_free(fabrics *self);

halay_status fabric_convert(fabric *self, const formula *how, const segment *segments,
                            size_t count);
halay_status fabric_copy(fabric *self, void *to, const void *from, size_t bytes);
halay_status fabric_reduce(fabric *self, const formula *how, stack sources, void *to);

/* Collective. The first delivers self->parcels, this rank's own included. */
halay_status fabric_exchange(fabric *self);
halay_status fabric_broadcast(fabric *self, void *memory, size_t bytes, int root);

#endif
