/* One attempt at a job, in the supervisor: job.c takes it through its phases, and events.c reacts
 * to what happens meanwhile. */
#ifndef HALAY_LAUNCH_SUPERVISOR_ATTEMPT_H
#define HALAY_LAUNCH_SUPERVISOR_ATTEMPT_H

#include "cli/stopwatch.h"
#include "launch/mpirun/mpirun.h"
#include "launch/supervisor/job_host.h"
#include "launch/supervisor/output.h"

/* What lasts across restarts. */
typedef struct job {
  options opts;
  host_list hosts;
  mpirun mpi;
  output output;
  int signal_fd;
  bool is_stop_requested;
} job;

typedef enum attempt_phase { PHASE_CONNECTING, PHASE_RUNNING, PHASE_STOPPING } attempt_phase;

typedef struct attempt {
  job *job;
  attempt_phase phase;
  char name[NAME_BYTES];
  job_host *hosts; /* one for each host */
  size_t host_count;

  pid_t mpirun; /* 0 unless it runs */
  int mpirun_status;
  channel mpirun_output;
  int ssh_shim_listener;
  int ranks, started_ranks, ended_ranks;

  stopwatch watch;
  double seconds, last_heartbeat_at, stop_requested_at;
  bool has_failed;
  int exit_code;
} attempt;

/* Returns halayrun's exit status. `has_run` says whether the job got as far as mpirun. */
int attempt_run(job *parent, bool *has_run);

/* Waits for up to a tick, and deals with all that has happened. */
void events_poll(attempt *self);
/* Only the first failure counts, and is printed. */
__attribute__((format(printf, 3, 4))) void attempt_fail(attempt *self, int exit_code,
                                                        const char *format, ...);
void attempt_send_to_hosts(attempt *self, message_kind kind, int number);
/* Hangs up, and fails the job if it needs the host. */
void attempt_drop_host(attempt *self, job_host *lost, const char *reason);

#endif
