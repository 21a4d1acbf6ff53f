/* Decides how many ranks each host runs. */
#pragma once

#include "launch/mpirun/command.h"
#include "launch/supervisor/job_host.h"

/* Returns 0 for a host that is not connected, or is leaving the job. */
int usable_slots(const job_host *host);
/* Sets each host's ranks. Returns the total, or 0 with the reason in halay_last_error(). As in
 * Horovod, the first attempt of a job with a discovery script needs -np slots. */
int place_ranks(job_host *hosts, size_t count, const options *opts, bool is_first);
void describe_layout(const job_host *hosts, size_t count, mpi_layout *layout);
