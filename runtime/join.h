/* A rank that has joined still owns its shards, so it takes every step with the others. */
#ifndef HALAY_RUNTIME_JOIN_H
#define HALAY_RUNTIME_JOIN_H

#include "runtime/optimizer.h"

/* Collective, as a step's turn begins. Tells the ranks that have joined which optimizer it is, and
 * its hyperparameters, which their own loops no longer set. */
halay_status join_brief_the_joined(halay_optimizer *optimizer);

#endif
