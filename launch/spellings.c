#include "launch/spellings.h"

#include "cli/outcome.h"

#include <stdio.h>
#include <string.h>

static const char *const aliases[][2] = {
    {"-np", "num-proc"},         {"--np", "num-proc"},
    {"-n", "num-proc"},          {"-H", "hosts"},
    {"--host", "hosts"},         {"-host", "hosts"},
    {"-hostfile", "hostfile"},   {"-p", "ssh-port"},
    {"-i", "ssh-identity-file"}, {"-x", "env"},
    {"-cb", "check-build"},      {"-h", "help"},
    {"-v", "version"},           {"--network-interfaces", "network-interface"},
    {"--min-num-proc", "min-np"}};

static const flag built_in[] = {{.name = "help"}, {.name = "version"}};

/* They tune what Halay does not have, or ask for what it always does. */
static const flag idle_flags[] = {{.name = "cycle-time-ms", .value = "MS"},
                                  {.name = "cache-capacity", .value = "N"},
                                  {.name = "autotune"},
                                  {.name = "hierarchical-allreduce"},
                                  {.name = "hierarchical-allgather"},
                                  {.name = "timeline-mark-cycles"},
                                  {.name = "disable-cache"},
                                  {.name = "stall-check"},
                                  {.name = "mpi"}};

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
    const flag *idle = find_flag(idle_flags, sizeof idle_flags / sizeof idle_flags[0], name);
    const flag *found = idle ? idle : find_flag(spec->flags, spec->flag_count, name);
    if (!found) found = find_flag(built_in, sizeof built_in / sizeof built_in[0], name);
    const char *value = strchr(argument, '=');
    if (!found || (value && !found->value))
      return refuse("cannot make sense of %s; see --help", argument);
    if (found->value) value = value ? value + 1 : *argv++;
    if (found->value && !value) return refuse("%s needs a value", spelling);
    if (idle)
      fprintf(stderr, "halayrun: %s has no effect in Halay\n", spelling);
    else if (!value)
      words_add(flags, "--%s", name);
    else if (*value || strcmp(name, "mpi-args") != 0)
      words_add(flags, "--%s=%s", name, value);
  }
  words_add_all(program, (const char *const *)argv);
  return true;
}
