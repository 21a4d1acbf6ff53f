/* Opens GPU transports. A transport is NCCL's if the ranks can use NCCL, and otherwise goes over
 * MPI through pinned memory, with one warning. Both calls are collective. */
#pragma once

#include "collectives/transport/gpu/gpu_context.h"

/* Opens self->transport, over the global communicator, unless it is open already. */
halay_status gpu_connect(gpu_context *self);
/* Opens a further transport, for a subset or a lone rank. */
halay_status gpu_open_transport(gpu_context *self, communicator *comm, gpu_transport **transport);
