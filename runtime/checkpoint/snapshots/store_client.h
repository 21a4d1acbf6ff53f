/* The snapshot store, which halayrun's host daemon keeps in its memory (core/halayrun_protocol.h).
 * `snapshot` is always the path of one snapshot's folder in the store. */
#pragma once

#include "collectives/comm/communicator.h"

#include <limits.h>

/* Returns NULL unless halayrun may restart this job. */
const char *store_client_path(void);
halay_status store_client_snapshot_path(uint64_t unique_id, int64_t step, char snapshot[PATH_MAX]);
bool store_client_has_restart_request(void);

/* ---- Each of these waits for halayrun's answer, until the communicator breaks. */

halay_status store_client_write_file(communicator *comm, const char *snapshot, const char *name,
                                     const void *data, size_t bytes);
/* For rank 0, once every rank has written its files. Returns when the buddies have their copies. */
halay_status store_client_complete(communicator *comm, const char *snapshot);
/* Collective. halayrun kills the ranks during this call, unless the job is ending for good. */
halay_status store_client_await_restart(communicator *comm);
