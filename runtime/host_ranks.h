/* The ranks on this rank's host, with transports of their own, over which the strategy "hybrid"
 * allgathers new weights. A context's optimizers share them. */
#pragma once

#include "collectives/transport/gpu/gpu_context.h"
#include "collectives/transport/host/transports.h"

/* All zeros is one that is not connected. */
typedef struct host_ranks {
  communicator *comm;
  transports transports;
  gpu_transport *gpu_transport; /* NULL on CPUs, and for a rank that is alone on its host */
} host_ranks;

/* Collective over `global`, straight after a call check. It makes whatever is still missing. `gpu`
 * is NULL on CPUs. */
halay_status host_ranks_connect(host_ranks *self, communicator *global, gpu_context *gpu);
/* Collective. A GPU must have been drained. */
void host_ranks_free(host_ranks *self, gpu_context *gpu);
