/* The standing check that replicas have not drifted. Every 16th step takes a checksum of the next
 * 16th of the weights, and the following header compares it. Weights that their owner has just sent
 * to every rank are equal, and are left out. */
#ifndef HALAY_RUNTIME_STEP_CHECKS_REPLICA_CHECKSUM_H
#define HALAY_RUNTIME_STEP_CHECKS_REPLICA_CHECKSUM_H

#include "runtime/optimizer.h"

/* After an update. */
halay_status replica_checksum_launch(halay_optimizer *optimizer, stream_handle stream);
/* 0 if the latest step took none. On a GPU this waits for that step. */
halay_status replica_checksum_collect(const halay_optimizer *optimizer, uint32_t *checksum);

#endif
