#ifndef HALAY_COLLECTIVES_OPS_HOST_ALLREDUCE_H
#define HALAY_COLLECTIVES_OPS_HOST_ALLREDUCE_H

#include "collectives/ops/fusion.h"

/* Collective. */
halay_status allreduce_on_host(const fusion *tensors);

#endif
