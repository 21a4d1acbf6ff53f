#include "launch/options/horovod_flags.h"

#include "launch/common/strings.h"

#include <fnmatch.h>
#include <string.h>

static const char *const aliases[][2] = {{"-np", "num-proc"},
                                         {"--np", "num-proc"},
                                         {"-n", "num-proc"},
                                         {"-H", "hosts"},
                                         {"--host", "hosts"},
                                         {"-host", "hosts"},
                                         {"-hostfile", "hostfile"},
                                         {"-p", "ssh-port"},
                                         {"-i", "ssh-identity-file"},
                                         {"-x", "env"},
                                         {"-cb", "check-build"},

                                         {"--network-interfaces", "network-interface"},
                                         {"--nics", "network-interface"},
                                         {"--min-num-proc", "min-np"}};

static const unsupported_flag unsupported_flags[] = {
    {"--@(cycle-time-ms|cache-capacity|autotune-*|num-nccl-streams|thread-affinity)", true, NULL},
    {"--?(no-)@(autotune|hierarchical-all@(reduce|gather)|torus-allreduce|timeline-mark-cycles)",
     false, NULL},
    {"--@(disable-cache|stall-check|mpi|gloo|mpi-threads-disable|log-@(without|hide)-timestamp)",
     false, NULL},
    {"-@(prefix-timestamp|-prefix-output-with-timestamp)", false, NULL},
    {"--@(max-np|max-num-proc|host-discovery-script|slots-per-host|elastic-timeout|reset-limit|"
     "blacklist-cooldown-range)",
     true, "a job never grows; list the hosts, and give --max-restarts and --min-np"},
    {"--gloo-timeout-seconds", true, "use --stall-check-shutdown-time-seconds"},
    {"--@(tcp|binding-args)", false, "give mpirun's own flags with --mpi-args"},
    {"--config-file", true, "give its settings as flags"},
    {"--jsrun", false, "start the program with jsrun itself"}};

const unsupported_flag *find_unsupported_flag(const char *name) {
  for (size_t i = 0; i < sizeof unsupported_flags / sizeof unsupported_flags[0]; i++)
    if (fnmatch(unsupported_flags[i].pattern, name, FNM_EXTMATCH) == 0)
      return &unsupported_flags[i];
  return NULL;
}

const char *flag_long_name(const char *name) {
  for (size_t i = 0; i < sizeof aliases / sizeof aliases[0]; i++)
    if (strcmp(aliases[i][0], name) == 0) return aliases[i][1];
  return starts_with(name, "--") ? name + 2 : "";
}
