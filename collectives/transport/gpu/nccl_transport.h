/* The GPU transport over NCCL. */
#pragma once

#include "collectives/transport/gpu/gpu_context.h"

/* Collective. `transport` may be set after a failure too, and must then be closed. */
halay_status nccl_transport_create(gpu_context *gpu, communicator *comm, gpu_transport **transport);
