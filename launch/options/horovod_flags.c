#include "launch/options/horovod_flags.h"

#include "cli/errors.h"
#include "launch/common/strings.h"

#include <string.h>

/* This is all of horovodrun 0.28's list, so an abbreviation means here what it means there, and a
 * new flag of halayrun's cannot make one ambiguous. Of two short flags that begin alike, the longer
 * comes first. */
static const foreign_flag flags[] = {
    {"--help", .own_name = "help"},
    {"--version", .own_name = "version"},
    {"--num-proc", .own_name = "num-proc"},
    {"--hosts", .own_name = "hosts"},
    {"--hostfile", .own_name = "hostfile"},
    {"--ssh-port", .own_name = "ssh-port"},
    {"--ssh-identity-file", .own_name = "ssh-identity-file"},
    {"--check-build", .own_name = "check-build"},
    {"--start-timeout", .own_name = "start-timeout"},
    {"--network-interface", .own_name = "network-interface"},
    {"--output-filename", .own_name = "output-filename"},
    {"--verbose", .own_name = "verbose"},
    {"--fusion-threshold-mb", .own_name = "fusion-threshold-mb"},
    {"--min-np", .own_name = "min-np"},
    {"--max-np", .own_name = "max-np"},
    {"--host-discovery-script", .own_name = "host-discovery-script"},
    {"--slots-per-host", .own_name = "slots-per-host"},
    {"--elastic-timeout", .own_name = "elastic-timeout"},
    {"--blacklist-cooldown-range", .own_name = "blacklist-cooldown-range"},
    {"--timeline-filename", .own_name = "timeline-filename"},
    {"--no-stall-check", .own_name = "no-stall-check"},
    {"--stall-check-warning-time-seconds", .own_name = "stall-check-warning-time-seconds"},
    {"--stall-check-shutdown-time-seconds", .own_name = "stall-check-shutdown-time-seconds"},
    {"--mpi-args", .own_name = "mpi-args"},
    {"--log-level", .own_name = "log-level"},

    {"-np", .own_name = "num-proc"},
    {"-hostfile", .own_name = "hostfile"},
    {"-H", .own_name = "hosts"},
    {"-p", .own_name = "ssh-port"},
    {"-i", .own_name = "ssh-identity-file"},
    {"-cb", .own_name = "check-build"},
    {"-v", .own_name = "version"},
    {"--network-interfaces", .own_name = "network-interface"},
    {"--min-num-proc", .own_name = "min-np"},
    {"--max-num-proc", .own_name = "max-np"},
    {"--reset-limit", .own_name = "max-restarts"},
    /* These come from mpirun and from Horovod's other launchers. */
    {"--np", .own_name = "num-proc"},
    {"-n", .own_name = "num-proc"},
    {"--host", .own_name = "hosts"},
    {"-host", .own_name = "hosts"},
    {"-h", .own_name = "help"},
    {"-x", .own_name = "env"},
    {"--nics", .own_name = "network-interface"},

    {"--cycle-time-ms", .takes_value = true},
    {"--cache-capacity", .takes_value = true},
    {"--autotune-log-file", .takes_value = true},
    {"--autotune-warmup-samples", .takes_value = true},
    {"--autotune-steps-per-sample", .takes_value = true},
    {"--autotune-bayes-opt-max-samples", .takes_value = true},
    {"--autotune-gaussian-process-noise", .takes_value = true},
    {"--num-nccl-streams", .takes_value = true},
    {"--thread-affinity", .takes_value = true},
    {.name = "--autotune"},
    {.name = "--no-autotune"},
    {.name = "--hierarchical-allreduce"},
    {.name = "--no-hierarchical-allreduce"},
    {.name = "--hierarchical-allgather"},
    {.name = "--no-hierarchical-allgather"},
    {.name = "--torus-allreduce"},
    {.name = "--no-torus-allreduce"},
    {.name = "--timeline-mark-cycles"},
    {.name = "--no-timeline-mark-cycles"},
    {.name = "--mpi-threads-disable"},
    {.name = "--no-mpi-threads-disable"},
    {.name = "--log-with-timestamp"},
    {.name = "--log-without-timestamp"},
    {.name = "--log-hide-timestamp"},
    {.name = "--no-log-hide-timestamp"},
    {.name = "-prefix-timestamp"},
    {.name = "--prefix-output-with-timestamp"},
    {.name = "--disable-cache"},
    {.name = "--stall-check"},
    {.name = "--mpi"},
    {.name = "--gloo"},

    {"--gloo-timeout-seconds", .advice = "use --stall-check-shutdown-time-seconds"},
    {"--tcp", .advice = "give mpirun's own flags, as in --mpi-args='--mca pml ob1'"},
    {"--binding-args", .advice = "give mpirun's own flags, as in --mpi-args='--bind-to socket'"},
    {"--config-file", .advice = "give its settings as flags"},
    {"--jsrun", .advice = "start the program with jsrun itself"}};

static const foreign_flag *const end = flags + sizeof flags / sizeof flags[0];

static bool mean_the_same(const foreign_flag *a, const foreign_flag *b) {
  return a->own_name && b->own_name && strcmp(a->own_name, b->own_name) == 0;
}

bool find_foreign_flag(const char *argument, const foreign_flag **found, const char **value) {
  size_t length = strcspn(argument, "=");
  *value = argument[length] ? argument + length + 1 : NULL;
  for (*found = flags; *found < end; ++*found)
    if (strlen((*found)->name) == length && starts_with(argument, (*found)->name)) return true;
  *found = NULL;
  for (const foreign_flag *one = flags; one < end; one++) {
    if (length <= 2 || strncmp(one->name, argument, length) != 0) continue;
    if (*found && !mean_the_same(*found, one))
      return fail("%.*s could be %s or %s", (int)length, argument, (*found)->name, one->name);
    *found = one;
  }
  for (const foreign_flag *one = flags; !*found && one < end; one++) {
    if (one->name[1] == '-' || !starts_with(argument, one->name)) continue;
    *found = one;
    *value = argument + strlen(one->name);
  }
  return true;
}
