/* Decides how many ranks each host runs. */
#pragma once

#include "launch/mpirun/command.h"
#include "launch/supervisor/job_host.h"

/* Sets each host's ranks. Returns the total, or 0 with the reason in halay_last_error().
 */
int place_ranks(job_host *hosts, size_t count, const options *opts);
void describe_layout(const job_host *hosts, size_t count, mpi_layout *layout);
