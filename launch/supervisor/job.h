/* The job that the user asked for: the supervisor's state that lasts across restarts. */
#pragma once

#include "cli/stopwatch.h"
#include "launch/hosts/discovery.h"
#include "launch/mpirun/mpirun.h"
#include "launch/supervisor/job_host.h"
#include "launch/supervisor/output.h"

enum { REASON_BYTES = 2048 };

/* See elastic/snapshots.h. */
typedef struct job_snapshots {
  bool are_taken; /* the program has shown that it takes snapshots */
  char names[SNAPSHOT_STAGES][SNAPSHOT_NAME_BYTES]; /* empty where there is none */
  char loss[512]; /* describes a lost snapshot, until there is a new one */
  bool is_loss_reported;
  double failing_since; /* when copies began to fail, or infinity */
} job_snapshots;

typedef struct job {
  options opts;
  host_list listed; /* the hosts at the start */
  mpirun mpi;
  output output;
  char name[NAME_BYTES];
  int signal_fd;
  bool is_stop_requested, has_had_sigint;
  stopwatch watch;
  double seconds, last_heartbeat_at;

  /* This has every host that was ever listed, so a host keeps its index and its address. */
  job_host *hosts;
  size_t host_count;
  discovery discovery;
  double discovery_changed_at; /* when the script last started or ended */
  bool has_discovery_failed;

  job_snapshots snapshots;
  bool is_saving_snapshot, is_snapshot_saved;
  int restarts;
  int failures_in_a_row, kills_in_a_row; /* with no newer snapshot in between */
  const job_host *last_failed_host;
  char change[REASON_BYTES]; /* why the latest attempt ended, until that has been printed */
  double changed_at;
} job;

#define FOR_EACH_HOST(name, parent)                                                                \
  for (job_host * (name) = (parent)->hosts; (name) < (parent)->hosts + (parent)->host_count;       \
       (name)++)

/* Prints the command under --verbose. */
void job_show_command(job *self, const strlist *command);

/* Parses the command line, and finds the hosts and mpirun. On failure, halay_last_error() has the
 * reason. */
bool job_prepare(job *self, char **argv);
