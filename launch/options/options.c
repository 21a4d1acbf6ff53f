#include "launch/options/options.h"

#include "cli/outcome.h"
#include "launch/options/horovod_flags.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { NOT_GIVEN = -1, MAX_NUMBER = 1000000, MIN_SILENCE_SECONDS = 2 };

/* The flags that only set the library's variables. */
typedef struct library_settings {
  const char *timeline, *log_level;
  int64_t fusion_mb, warning_seconds, timeout_seconds;
  bool no_stall_check;
} library_settings;

static bool matches(const char *pattern, const char *text) {
  return fnmatch(pattern, text, FNM_EXTMATCH | FNM_CASEFOLD) == 0;
}

static bool add_settings(const library_settings *opts, strlist *variables) {
  if (opts->log_level && !matches("@(trace|debug|info|warning|error|fatal)", opts->log_level))
    return refuse("--log-level is '%s', but must be trace, debug, info, warning, error or fatal",
                  opts->log_level);
  if (opts->log_level) strlist_add(variables, "HALAY_LOG_LEVEL=%s", opts->log_level);
  if (opts->timeline) strlist_add(variables, "HALAY_TIMELINE=%s", opts->timeline);
  if (opts->fusion_mb != NOT_GIVEN) /* to the library, 0 bytes means the default and 1 none */
    strlist_add(variables, "HALAY_FUSION_BYTES=%" PRId64,
                opts->fusion_mb ? opts->fusion_mb << 20 : 1);
  if (opts->timeout_seconds != NOT_GIVEN)
    strlist_add(variables, "HALAY_TIMEOUT_SECONDS=%" PRId64, opts->timeout_seconds);
  if (opts->no_stall_check)
    STRLIST_ADD(variables, "HOROVOD_STALL_CHECK_DISABLE=1", "HALAY_STALL_WARNING_SECONDS=0");
  else if (opts->warning_seconds != NOT_GIVEN)
    strlist_add(variables, "HALAY_STALL_WARNING_SECONDS=%" PRId64, opts->warning_seconds);
  return true;
}

static bool add_variable(const char *text, strlist *variables) {
  if (!matches("[a-z_]*([a-z0-9_])?(=*)", text))
    return refuse("-x is '%s', but must be NAME or NAME=VALUE", text);
  const char *value = getenv(text);
  if (strchr(text, '='))
    strlist_add(variables, "%s", text);
  else if (value)
    strlist_add(variables, "%s=%s", text, value);
  return true;
}

static bool read_repeated_flags(options *self) {
  strlist interfaces = {0};
  bool ok = true;
  for (size_t i = 1; ok && i < self->arguments.count; i++) {
    const char *argument = self->arguments.items[i];
    const char *value = argument + strcspn(argument, "=") + 1;
    if (starts_with(argument, "--env=")) ok = add_variable(value, &self->variables);
    if (starts_with(argument, "--mpi-args="))
      ok = strlist_split(&self->mpi_arguments, value, "--mpi-args");
    if (!starts_with(argument, "--network-interface=")) continue;
    strlist_add(&interfaces, "%s", value);
    ok = matches("+([a-z0-9_./:-])*(,+([a-z0-9_./:-]))", value) ||
         refuse("--network-interface is '%s', but must be names such as eth0,eth1", value);
  }
  for (size_t i = 0; i < self->mpi_arguments.count; i++)
    self->is_unbound |= matches("?(-)-bind-to", self->mpi_arguments.items[i]);
  if (interfaces.count > 0) self->interfaces = strlist_join(&interfaces, ",");
  if (self->interfaces && !strchr(self->interfaces, '/')) /* the second '=' asks for whole names */
    strlist_add(&self->variables, "NCCL_SOCKET_IFNAME==%s", self->interfaces);
  strlist_clear(&interfaces);
  return ok;
}

static bool check_numbers(const command *spec) {
  for (const flag *one = spec->flags; one < spec->flags + spec->flag_count; one++) {
    int limit = strcmp(one->name, "ssh-port") == 0 ? UINT16_MAX : MAX_NUMBER;
    if (one->integer && *one->integer > limit)
      return refuse("--%s may be at most %d", one->name, limit);
  }
  return true;
}

static bool check_combination(const options *self) {
  if (self->host_text && self->hostfile) return refuse("give -H or --hostfile, not both");
  if (self->ranks && self->min_ranks > self->ranks)
    return refuse("--min-np %" PRId64 " is more than -np %" PRId64, self->min_ranks, self->ranks);
  if (self->is_doctor && self->program.count > 0)
    return refuse("--doctor runs no program, but '%s' is given", self->program.items[0]);
  return self->is_doctor || self->checks_build || self->program.count > 0 ||
         refuse("there is no program to run; see --help");
}

static bool read_start_timeout(options *self) {
  const char *text = getenv("HOROVOD_START_TIMEOUT");
  if (self->start_timeout_seconds > 0) return true;
  char *end = "";
  self->start_timeout_seconds = text && *text ? strtod(text, &end) : 30;
  return (!*end && self->start_timeout_seconds > 0) ||
         refuse("HOROVOD_START_TIMEOUT is '%s', but must be a number above 0", text);
}

bool options_parse(char **argv, options *result) {
  *result = (options){.grace_seconds = 120, .host_timeout_seconds = 60};
  library_settings library = {
      .fusion_mb = NOT_GIVEN, .warning_seconds = NOT_GIVEN, .timeout_seconds = NOT_GIVEN};
  const char *shell = getenv("HALAYRUN_REMOTE_SHELL");
  const char *repeated = NULL;
  const flag flags[] = {
      {"num-proc", "N", "or -np: the ranks (all slots)", .integer = &result->ranks, .min = 1},
      {"hosts", "A:N,B:N", "or -H: hosts and their slots (Slurm's, or this host)",
       .text = &result->host_text},
      {"hostfile", "FILE", "lines of HOST slots=N, or HOST:N", .text = &result->hostfile},
      {"ssh-port", "PORT", "or -p", .integer = &result->ssh_port, .min = 1},
      {"ssh-identity-file", "FILE", "or -i", .text = &result->ssh_identity},
      {"remote-shell", "COMMAND", "in place of ssh or srun", .text = &shell},
      {"network-interface", "NAMES", "for MPI and NCCL; may be repeated", .text = &repeated},
      {"env", "NAME[=VALUE]", "or -x: a variable for the ranks; may be repeated",
       .text = &repeated},
      {"start-timeout", "S", "for hosts to answer, and again for ranks to start (30)",
       .number = &result->start_timeout_seconds},
      {"host-timeout", "S", "a host that is silent for this long is lost (60)",
       .integer = &result->host_timeout_seconds, .min = MIN_SILENCE_SECONDS},
      {"grace-period", "S", "the time to checkpoint after SIGTERM (120)",
       .number = &result->grace_seconds},
      {"max-restarts", "K", "run a failed job again, up to K times (0)",
       .integer = &result->max_restarts},
      {"min-np", "N", "go on without lost hosts while N slots remain",
       .integer = &result->min_ranks, .min = 1},
      {"output-filename", "DIR", "also write DIR/rank.N/stdout and stderr",
       .text = &result->output_folder},
      {"no-tag-output", NULL, "leave out the [rank] before each line",
       .is_set = &result->is_untagged},
      {"no-bind", NULL, "let every rank use all cores", .is_set = &result->is_unbound},
      {"timeline-filename", "FILE", "sets HALAY_TIMELINE", .text = &library.timeline},
      {"fusion-threshold-mb", "MB", "sets HALAY_FUSION_BYTES; 0 is no fusion",
       .integer = &library.fusion_mb},
      {"log-level", "LEVEL", "sets HALAY_LOG_LEVEL", .text = &library.log_level},
      {"no-stall-check", NULL, "no warnings of stalls, and no deadline",
       .is_set = &library.no_stall_check},
      {"stall-check-warning-time-seconds", "S", "(60)", .integer = &library.warning_seconds},
      {"stall-check-shutdown-time-seconds", "S", "0 is no deadline (600)",
       .integer = &library.timeout_seconds},
      {"mpi-args", "WORDS", "more arguments for mpirun", .text = &repeated},
      {"mpirun", "PATH", "(the one beside the MPI library)", .text = &result->mpirun},
      {"doctor", NULL, "check the hosts and the links between them", .is_set = &result->is_doctor},
      {"check-build", NULL, "or -cb: show what Halay has here", .is_set = &result->checks_build},
      {"dry-run", NULL, "show the plan, and contact no host", .is_set = &result->is_dry_run},
      {"verbose", NULL, "show commands, bindings and all that mpirun says",
       .is_set = &result->is_verbose},
  };
  const command spec = {"Usage: halayrun [FLAG]... PROGRAM [ARGUMENT]...\n"
                        "Starts a job on one host or many. A host has a slot for each GPU, or else "
                        "for each NUMA node,\nunless told otherwise. Defaults are in brackets.",
                        flags, sizeof flags / sizeof flags[0]};
  return normalize_arguments(&spec, argv, &result->arguments, &result->program) &&
         flags_parse(&spec, (int)result->arguments.count, result->arguments.items) &&
         check_numbers(&spec) && check_combination(result) && read_start_timeout(result) &&
         read_repeated_flags(result) && add_settings(&library, &result->variables) &&
         (!shell || strlist_split(&result->remote_shell, shell, "--remote-shell"));
}

bool options_set_visible_devices(const options *self) {
  for (size_t i = 0; i < self->variables.count; i++)
    if (starts_with(self->variables.items[i], "CUDA_VISIBLE_DEVICES=")) return true;
  return false;
}
