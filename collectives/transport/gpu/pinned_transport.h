/* The GPU transport over MPI. Data goes a piece at a time to pinned host memory, across MPI, and
 * back to the GPU. Each piece waits for the stream before MPI runs. That wait completes both the
 * piece's own download and the previous piece's upload, so one pair of buffers is enough. */
#pragma once

#include "collectives/transport/gpu/gpu_context.h"

/* Collective. `transport` may be set after a failure too, and must then be closed. */
halay_status pinned_transport_create(gpu_context *gpu, communicator *comm,
                                     gpu_transport **transport);
