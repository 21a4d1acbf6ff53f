/* Allgathers among the GPUs that together hold one copy of the state. */
#pragma once

#include "collectives/transport/gpu/transport.h"
#include "runtime/optimizer.h"

/* NULL if this rank holds its copy alone. */
gpu_transport *holders_transport(const halay_optimizer *optimizer);
/* Collective over that transport. Each span has an equal part for each shard. */
halay_status holders_allgather(const halay_optimizer *optimizer, const span *spans, size_t count);
