/* halayrun's command line. */
#pragma once

#include "launch/common/strings.h"

#include <stdint.h>

/* The value of max_restarts and max_ranks that sets no limit. */
enum { NO_LIMIT = INT32_MAX };

/* A field is zero or NULL if its flag was not given and has no default. */
typedef struct options {
  int64_t ranks, min_ranks, max_ranks, max_restarts, slots_per_host, ssh_port;
  const char *host_text, *hostfile, *ssh_identity, *output_folder, *mpirun;
  char *interfaces; /* "eth0,eth1" */
  double start_timeout_seconds, grace_seconds;
  int64_t host_timeout_seconds;
  bool is_untagged, is_unbound, checks_build, is_doctor, is_dry_run, is_verbose;
  bool is_elastic, has_no_spares;
  const char *discovery_script;
  double elastic_timeout_seconds, min_cooldown_seconds, max_cooldown_seconds;
  strlist remote_shell, mpi_arguments, program;
  strlist variables; /* NAME=VALUE, from -x and from the flags that are the library's settings */

  /* These come from Open MPI's parameters (mpirun/site_settings.h). */
  strlist site_shell, site_shell_arguments;
  bool site_excludes_for_ranks, site_excludes_for_daemons;
} options;

/* --help and --version print and exit. On failure, halay_last_error() has the reason. */
bool options_parse(char **argv, options *result);
static inline bool options_keep_snapshots(const options *self) {
  return self->is_elastic || self->max_restarts > 0;
}
/* Returns whether -x sets CUDA_VISIBLE_DEVICES, which then applies on every host. */
bool options_set_visible_devices(const options *self);
