#pragma once

#include "collectives/ops/fusion.h"

/* Collective. */
halay_status allreduce_on_host(const fusion *tensors);
