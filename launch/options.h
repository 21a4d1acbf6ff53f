/* halayrun's command line. */
#ifndef HALAY_LAUNCH_OPTIONS_H
#define HALAY_LAUNCH_OPTIONS_H

#include "launch/words.h"

#include <stdint.h>

/* Zero or NULL where a flag without a default is not given. */
typedef struct options {
  int64_t ranks, min_ranks, max_restarts, ssh_port;
  const char *host_list, *hostfile, *ssh_identity, *output_folder, *mpirun;
  char *interfaces; /* "eth0,eth1" */
  double start_seconds, grace_seconds;
  int64_t silence_seconds;
  bool is_untagged, is_unbound, checks_build, is_doctor, is_dry_run, is_verbose;
  words remote_shell, mpi_arguments, program;
  words variables; /* NAME=VALUE, from -x and from the flags that are the library's settings */
  words arguments; /* which the texts above point into */
} options;

/* --help and --version print and exit. False with the reason in halay_last_error(). */
bool options_parse(char **argv, options *result);
/* Whether -x sets CUDA_VISIBLE_DEVICES, which then holds on every host. */
bool options_choose_gpus(const options *self);

#endif
