#include "launch/options/horovod_flags.h"

#include "cli/outcome.h"

#include <fnmatch.h>
#include <stdio.h>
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
                                         {"-h", "help"},
                                         {"-v", "version"},
                                         {"--network-interfaces", "network-interface"},
                                         {"--nics", "network-interface"},
                                         {"--min-num-proc", "min-np"}};

static const flag built_in[] = {{.name = "help"}, {.name = "version"}};

/* The rest of horovodrun's flags. Those with no advice tune what Halay does not have, or ask for
 * what it always does. */
typedef struct unsupported_flag {
  const char *pattern;
  bool takes_value;
  const char *advice;
} unsupported_flag;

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

static const unsupported_flag *find_unsupported(const char *spelling) {
  for (size_t i = 0; i < sizeof unsupported_flags / sizeof unsupported_flags[0]; i++)
    if (fnmatch(unsupported_flags[i].pattern, spelling, FNM_EXTMATCH) == 0)
      return &unsupported_flags[i];
  return NULL;
}

static const flag *find_flag(const flag *flags, size_t count, const char *name) {
  for (size_t i = 0; i < count; i++)
    if (strcmp(flags[i].name, name) == 0) return &flags[i];
  return NULL;
}

static const char *long_name_of(const char *spelling) {
  for (size_t i = 0; i < sizeof aliases / sizeof aliases[0]; i++)
    if (strcmp(aliases[i][0], spelling) == 0) return aliases[i][1];
  return starts_with(spelling, "--") ? spelling + 2 : "";
}

bool normalize_arguments(const command *spec, char **argv, strlist *flags, strlist *program) {
  strlist_add(flags, "%s", *argv++);
  while (*argv && **argv == '-') {
    const char *argument = *argv++;
    if (strcmp(argument, "--") == 0) break;
    char spelling[64];
    snprintf(spelling, sizeof spelling, "%.*s", (int)strcspn(argument, "="), argument);
    const char *name = long_name_of(spelling);
    const unsupported_flag *unsupported = find_unsupported(spelling);
    if (unsupported && unsupported->advice)
      return refuse("Halay has no %s: %s", spelling, unsupported->advice);
    const flag stand_in = {.value = unsupported && unsupported->takes_value ? "" : NULL};
    const flag *found = unsupported ? &stand_in : find_flag(spec->flags, spec->flag_count, name);
    if (!found) found = find_flag(built_in, sizeof built_in / sizeof built_in[0], name);
    const char *value = strchr(argument, '=');
    if (!found || (value && !found->value))
      return refuse("cannot make sense of %s; see --help", argument);
    if (found->value) value = value ? value + 1 : *argv++;
    if (found->value && !value) return refuse("%s needs a value", spelling);
    if (unsupported)
      print_line(stderr, "halayrun: %s has no effect in Halay", spelling);
    else if (!value)
      strlist_add(flags, "--%s", name);
    else if (*value || strcmp(name, "mpi-args") != 0)
      strlist_add(flags, "--%s=%s", name, value);
  }
  strlist_extend(program, (const char *const *)argv);
  return true;
}
