/* Checks that the ranks' copies of the model are equal. */
#pragma once

#include "runtime/optimizer.h"

/* Collective. Compares the ranks' written weights, written state and update counts, by a checksum
 * that the device takes. Then the written state takes effect, and the master weights follow. */
halay_status replica_check_written(halay_optimizer *optimizer);
/* Collective. Hashes every tensor on the host, which is slow, and names the first that differs. */
halay_status replica_check_all(halay_optimizer *optimizer);

/* After an update. Every 16th step takes a checksum of the next 16th of the weights, and the next
 * step's header compares it. Weights that were just allgathered are equal, and are left out. */
halay_status replica_checksum_launch(halay_optimizer *optimizer, stream_handle stream);
/* Gives 0 if the latest step took no checksum. On a GPU this waits for that step. */
halay_status replica_checksum_collect(const halay_optimizer *optimizer, uint32_t *checksum);
