#include "launch/spellings.h"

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
typedef struct foreign_flags {
  const char *pattern;
  bool take_value;
  const char *advice;
} foreign_flags;

static const foreign_flags foreign[] = {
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

static const foreign_flags *find_foreign(const char *spelling) {
  for (size_t i = 0; i < sizeof foreign / sizeof foreign[0]; i++)
    if (fnmatch(foreign[i].pattern, spelling, FNM_EXTMATCH) == 0) return &foreign[i];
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

bool respell_arguments(const command *spec, char **argv, words *flags, words *program) {
  words_add(flags, "%s", *argv++);
  while (*argv && **argv == '-') {
    const char *argument = *argv++;
    if (strcmp(argument, "--") == 0) break;
    char spelling[64];
    snprintf(spelling, sizeof spelling, "%.*s", (int)strcspn(argument, "="), argument);
    const char *name = long_name_of(spelling);
    const foreign_flags *idle = find_foreign(spelling);
    if (idle && idle->advice) return refuse("Halay has no %s: %s", spelling, idle->advice);
    const flag stand_in = {.value = idle && idle->take_value ? "" : NULL};
    const flag *found = idle ? &stand_in : find_flag(spec->flags, spec->flag_count, name);
    if (!found) found = find_flag(built_in, sizeof built_in / sizeof built_in[0], name);
    const char *value = strchr(argument, '=');
    if (!found || (value && !found->value))
      return refuse("cannot make sense of %s; see --help", argument);
    if (found->value) value = value ? value + 1 : *argv++;
    if (found->value && !value) return refuse("%s needs a value", spelling);
    if (idle)
      print_line(stderr, "halayrun: %s has no effect in Halay", spelling);
    else if (!value)
      words_add(flags, "--%s", name);
    else if (*value || strcmp(name, "mpi-args") != 0)
      words_add(flags, "--%s=%s", name, value);
  }
  words_add_all(program, (const char *const *)argv);
  return true;
}
