/* Notices a lost rank in a job that spans hosts and has no MPI launcher. MPI itself never reports
 * one, and MPICH crashes if it sends to one. So every rank keeps an idle TCP connection to rank 0,
 * which the kernel closes when the process ends, and rank 0 tells the others. */
#pragma once

#include "core/os/tcp.h"
#include "core/status.h"

#include <stdbool.h>

/* Rank 0 calls monitor_listen, and then every other rank monitor_connect. `job_id` tells the job's
 * ranks from strangers. The monitor lasts as long as the process. */
halay_status monitor_listen(int size, uint64_t job_id, tcp_endpoint *address);
halay_status monitor_connect(int rank, uint64_t job_id, const tcp_endpoint *address);

/* Fails once a rank is lost. This is only an atomic load, and succeeds if there is no monitor. */
halay_status monitor_check(void);
bool monitor_has_lost_rank(void);
/* Says whether this process has a context. Only then does its end count as a loss. */
void monitor_set_needed(bool is_needed);
