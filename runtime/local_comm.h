/* The ranks on this rank's host, with transports of their own, over which the strategy "hybrid"
 * allgathers new weights. A context's optimizers share them. */
#pragma once

#include "collectives/transport/gpu/gpu_context.h"
#include "collectives/transport/host/transports.h"

/* All zeros is one that is not connected. */
typedef struct local_comm {
  communicator *comm;
  transports transports;
  gpu_transport *gpu_transport; /* NULL on CPUs, and for a rank that is alone on its host */
} local_comm;

/* Collective over `global`, straight after a call check. It makes whatever is still missing. `gpu`
 * is NULL on CPUs. */
halay_status local_comm_connect(local_comm *self, communicator *global, gpu_context *gpu);
/* Collective. A GPU must have been drained. */
void local_comm_free(local_comm *self, gpu_context *gpu);
