/* Making the ranks' copies of a model equal, and checking that they are. */
#ifndef HALAY_RUNTIME_REPLICAS_H
#define HALAY_RUNTIME_REPLICAS_H

#include "runtime/optimizer.h"

/* Collective. Compares every parameter's weights, update count and written state. */
halay_status replicas_check(halay_optimizer *optimizer);

#endif
