/* One attempt at a job, in the launcher: job.c takes it through its phases, and events.c reacts to
 * what happens meanwhile. */
#ifndef HALAY_LAUNCH_JOB_H
#define HALAY_LAUNCH_JOB_H

#include "cli/stopwatch.h"
#include "launch/member.h"
#include "launch/mpirun.h"
#include "launch/output.h"

/* What lasts across restarts. */
typedef struct launcher {
  options given;
  hosts hosts;
  mpirun mpi;
  output output;
  int signals;
  bool is_asked_to_end;
} launcher;

typedef enum job_phase { CALLING, RUNNING, STOPPING } job_phase;

typedef struct job {
  launcher *owner;
  job_phase phase;
  char name[NAME_BYTES];
  member *members; /* one for each host */
  size_t member_count;

  pid_t mpirun; /* 0 unless it runs */
  int mpirun_status;
  channel mpirun_output;
  int agent_listener;
  int ranks, started_ranks, ended_ranks;

  stopwatch watch;
  double seconds, last_beat_at, asked_to_end_at;
  bool has_failed;
  int exit_code;
} job;

/* Returns halayrun's exit status. `has_run` says whether the job got as far as mpirun. */
int job_run(launcher *owner, bool *has_run);

/* Waits for up to a tick, and deals with all that has happened. */
void job_serve(job *self);
/* Only the first failure counts, and is printed. */
__attribute__((format(printf, 3, 4))) void job_fail(job *self, int exit_code, const char *format,
                                                    ...);
void job_tell_keepers(job *self, message_kind kind, int number);
/* Hangs up, and fails the job if it needs the host. */
void job_lose(job *self, member *lost, const char *reason);

#endif
