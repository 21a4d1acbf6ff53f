/* One run of the job's program. Each restart is a new attempt. */
#pragma once

#include "launch/supervisor/job.h"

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

  pid_t reaper; /* 0 once it has ended */
  bool is_mpirun_running;
  int mpirun_status;
  channel mpirun_output;
  int ssh_shim_listener;
  int ranks, started_ranks, ended_ranks;
  rank_state *rank_states;
  mpi_start mpi_start;

  bool has_begun_training, has_spares;

  double stop_requested_at, withdrawn_at; /* infinity until then */
  char planned_change[512];               /* why the ranks have been asked for a last snapshot */

  /* How the attempt ended. `has_failed` is set whenever the program has not finished, so also after
   * a planned change of hosts. */
  bool has_failed, is_planned, has_lost_host;
  bool is_final;    /* no restart would help */
  bool is_reported; /* `reason` has been printed */
  char reason[REASON_BYTES];
  double failed_at;
  job_host *failed_host; /* that of the rank that failed, or NULL */
  int exit_code;
} attempt;

attempt attempt_new(job *parent);

/* Whether the ranks have been asked to save and exit. */
static inline bool attempt_is_stopping(const attempt *self) {
  return self->stop_requested_at < INFINITY;
}

/* Records the attempt's first failure, and ignores later ones. A job that takes snapshots prints it
 * together with the outcome of the restart, and any other job prints it now. */
__attribute__((format(printf, 3, 4))) void attempt_fail(attempt *self, int exit_code,
                                                        const char *format, ...);
void attempt_end_as_planned(attempt *self);
/* Sends the ranks a signal, on which they are to save and exit. */
void attempt_request_stop(attempt *self, int number);
void attempt_send_to_hosts(attempt *self, message_kind kind, int number, const char *text);
/* Closes the connection to a host that has failed, and fails the attempt if that host has ranks. */
void attempt_drop_host(attempt *self, job_host *host, const char *reason);
