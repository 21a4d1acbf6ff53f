/* One run of the job's program. Each restart is a new attempt. */
#pragma once

#include "cli/stopwatch.h"
#include "launch/supervisor/job.h"
#include "launch/supervisor/job_host.h"

#include <math.h>

typedef enum attempt_phase { PHASE_CONNECTING, PHASE_RUNNING, PHASE_STOPPING } attempt_phase;

typedef struct rank_state {
  const job_host *host; /* NULL until the rank has started */
  bool has_called_init, has_exited;
  double exited_at;
} rank_state;

/* The ranks' wait for each other in halay_init (mpi_start.h). */
typedef struct mpi_start {
  bool is_under_way, is_done;
  double began_at, warning_seconds, timeout_seconds;
  int warnings;
} mpi_start;

typedef struct attempt {
  job *job;
  attempt_phase phase;
  char session_name[NAME_BYTES];
  job_host *hosts;
  size_t host_count;

  pid_t mpirun; /* the pid of mpirun's reaper while that runs, or else 0 */
  int mpirun_status;
  channel mpirun_output;
  int ssh_shim_listener;
  int ranks, started_ranks, ended_ranks;
  rank_state *rank_states;
  mpi_start mpi_start;

  stopwatch watch;
  double seconds, last_heartbeat_at, stop_requested_at;
  bool has_failed;
  int exit_code;
} attempt;

/* Whether the ranks have been asked to save and exit. */
static inline bool attempt_is_stopping(const attempt *self) {
  return self->stop_requested_at < INFINITY;
}

/* Records and prints the attempt's first failure. Later failures are ignored. */
__attribute__((format(printf, 3, 4))) void attempt_fail(attempt *self, int exit_code,
                                                        const char *format, ...);
void attempt_send_to_hosts(attempt *self, message_kind kind, int number);
/* Closes the connection to a host, and fails the attempt if that host has ranks. */
void attempt_drop_host(attempt *self, job_host *host, const char *reason);
