#include "launch/options/options.h"

#include "cli/errors.h"
#include "cli/flags.h"
#include "cli/print.h"
#include "launch/hosts/host_list.h"
#include "launch/options/horovod_flags.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { NOT_GIVEN = -1, MAX_NUMBER = 1000000, MIN_SILENCE_SECONDS = 2 };
#define COOLDOWN_FLAG "blacklist-cooldown-range"

/* The flags that only set the library's variables. */
typedef struct library_settings {
  const char *timeline, *log_level;
  int64_t fusion_mb, warning_seconds, timeout_seconds;
  bool no_stall_check;
} library_settings;

static bool matches(const char *pattern, const char *text) {
  return fnmatch(pattern, text, FNM_EXTMATCH | FNM_CASEFOLD) == 0;
}

static bool add_settings(const library_settings *settings, strlist *variables) {
  if (settings->log_level &&
      !matches("@(trace|debug|info|warning|error|fatal)", settings->log_level))
    return fail("--log-level is '%s', but must be trace, debug, info, warning, error or fatal",
                settings->log_level);
  if (settings->log_level) strlist_add(variables, "HALAY_LOG_LEVEL=%s", settings->log_level);
  if (settings->timeline) strlist_add(variables, "HALAY_TIMELINE=%s", settings->timeline);
  if (settings->fusion_mb !=
      NOT_GIVEN) /* the library takes 0 bytes as the default, 1 as no fusion */
    strlist_add(variables, "HALAY_FUSION_BYTES=%" PRId64,
                settings->fusion_mb ? settings->fusion_mb << 20 : 1);
  if (settings->timeout_seconds != NOT_GIVEN)
    strlist_add(variables, "HALAY_TIMEOUT_SECONDS=%" PRId64, settings->timeout_seconds);
  if (settings->no_stall_check)
    STRLIST_ADD(variables, "HOROVOD_STALL_CHECK_DISABLE=1", "HALAY_STALL_WARNING_SECONDS=0");
  else if (settings->warning_seconds != NOT_GIVEN)
    strlist_add(variables, "HALAY_STALL_WARNING_SECONDS=%" PRId64, settings->warning_seconds);
  return true;
}

static bool add_variable(const char *text, strlist *variables) {
  if (!matches("[a-z_]*([a-z0-9_])?(=*)", text))
    return fail("-x is '%s', but must be NAME or NAME=VALUE", text);
  const char *value = getenv(text);
  if (strchr(text, '='))
    strlist_add(variables, "%s", text);
  else if (value)
    strlist_add(variables, "%s=%s", text, value);
  return true;
}

static bool add_interfaces(const char *names, options *self) {
  char *earlier = self->interfaces;
  self->interfaces = earlier ? format_string("%s,%s", earlier, names) : format_string("%s", names);
  free(earlier);
  return matches("+([a-z0-9_./:-])*(,+([a-z0-9_./:-]))", names) ||
         fail("--network-interface is '%s', but must be names such as eth0,eth1", names);
}

static bool set_cooldown(const char *range, options *self) {
  char *end = NULL;
  self->is_elastic = true;
  self->min_cooldown_seconds = strtod(range, &end);
  self->max_cooldown_seconds = strtod(end + (*end == ','), &end);
  return (!*end && self->min_cooldown_seconds >= 1 &&
          self->max_cooldown_seconds >= self->min_cooldown_seconds) ||
         fail("--" COOLDOWN_FLAG " is '%s', but must be MIN MAX in seconds, with 1 <= MIN <= MAX",
              range);
}

/* The flags that add to lists or have two values have no target in the table. */
static bool set_flag(const flag *found, const char *value, options *self) {
  if (strcmp(found->name, "env") == 0) return add_variable(value, &self->variables);
  if (strcmp(found->name, "network-interface") == 0) return add_interfaces(value, self);
  if (strcmp(found->name, "mpi-args") == 0)
    return strlist_split(&self->mpi_arguments, value, "--mpi-args");
  if (strcmp(found->name, COOLDOWN_FLAG) == 0) return set_cooldown(value, self);
  int limit = strcmp(found->name, "ssh-port") == 0         ? UINT16_MAX
              : strcmp(found->name, "slots-per-host") == 0 ? MAX_SLOTS
                                                           : MAX_NUMBER;
  return flag_set(found, value) && (!found->integer || *found->integer <= limit ||
                                    fail("--%s may be at most %d", found->name, limit));
}

static const flag *find_flag(const command *spec, const char *name) {
  size_t length = strcspn(name, "=");
  for (const flag *one = spec->flags; one < spec->flags + spec->flag_count; one++)
    if (strlen(one->name) == length && starts_with(name, one->name)) return one;
  return NULL;
}

/* Reads one flag, and advances `rest` past the flag's value if that is a word of its own. */
static bool parse_flag(const command *spec, const char *argument, char ***rest, options *self) {
  const flag *found = starts_with(argument, "--") ? find_flag(spec, argument + 2) : NULL;
  const foreign_flag *foreign = NULL;
  const char *value = strchr(argument, '=') ? strchr(argument, '=') + 1 : NULL;
  if (!found && !find_foreign_flag(argument, &foreign, &value)) return false;
  if (foreign && foreign->advice)
    return fail("Halay has no %s: %s", foreign->name, foreign->advice);
  const char *own_name = foreign && foreign->own_name ? foreign->own_name : "";
  /* flags_parse prints the text for these two, and then exits. */
  if (!value && matches("@(help|version)", own_name))
    return flags_parse(spec, 2, (char *[]){"", *own_name == 'h' ? "--help" : "--version", NULL});
  if (*own_name) found = find_flag(spec, own_name);
  bool takes_value = found ? found->value != NULL : foreign && foreign->takes_value;
  if ((!found && !foreign) || (value && !takes_value))
    return fail("cannot make sense of %s; see --help", argument);
  if (takes_value && !value && !(value = *(*rest)++)) return fail("%s needs a value", argument);
  char range[64];
  if (found && value && strcmp(found->name, COOLDOWN_FLAG) == 0 && !strchr(value, ',') && **rest) {
    snprintf(range, sizeof range, "%s %s", value, *(*rest)++);
    value = range;
  }
  if (found) return set_flag(found, value ? value : "", self);
  print_line(stderr, "halayrun: %s has no effect in Halay", foreign->name);
  return true;
}

/* flags_parse cannot read this command line, since it has no aliases, no long flags with one dash,
 * and no flags that repeat. */
static bool parse_arguments(const command *spec, char **argv, options *self) {
  for (argv++; *argv && **argv == '-';) {
    const char *argument = *argv++;
    if (strcmp(argument, "--") == 0) break;
    if (!parse_flag(spec, argument, &argv, self)) return false;
  }
  strlist_extend(&self->program, (const char *const *)argv);
  return true;
}

static bool check_combination(const options *self) {
  if (self->host_text && self->hostfile) return fail("give -H or --hostfile, not both");
  if (self->ranks && self->min_ranks > self->ranks)
    return fail("--min-np %" PRId64 " is more than -np %" PRId64, self->min_ranks, self->ranks);
  if (self->discovery_script && (self->host_text || self->hostfile))
    return fail("--host-discovery-script lists the hosts, so give neither -H nor --hostfile");
  if (self->max_ranks && (self->ranks > self->max_ranks || self->min_ranks > self->max_ranks))
    return fail("--max-np %" PRId64 " is less than %s", self->max_ranks,
                self->ranks ? "-np" : "--min-np");
  if (self->is_doctor && self->program.count > 0)
    return fail("--doctor runs no program, but '%s' is given", self->program.items[0]);
  return self->is_doctor || self->checks_build || self->program.count > 0 ||
         fail("there is no program to run; see --help");
}

static bool read_timeout(const char *variable, double usual, double *seconds) {
  const char *text = getenv(variable);
  if (*seconds > 0) return true;
  char *end = "";
  *seconds = text && *text ? strtod(text, &end) : usual;
  return (!*end && *seconds > 0) ||
         fail("%s is '%s', but must be a number above 0", variable, text);
}

static bool fill_in_defaults(options *self) {
  self->is_elastic |=
      self->discovery_script || self->max_ranks || self->elastic_timeout_seconds > 0;
  if (self->max_restarts == NOT_GIVEN) self->max_restarts = self->is_elastic ? NO_LIMIT : 0;
  if (!self->host_timeout_seconds) self->host_timeout_seconds = self->is_elastic ? 10 : 60;
  if (!self->max_ranks)
    self->max_ranks = self->ranks && !self->discovery_script ? self->ranks : NO_LIMIT;
  if (self->is_elastic && !self->min_ranks) self->min_ranks = self->ranks ? self->ranks : 1;
  return read_timeout("HOROVOD_START_TIMEOUT", 30, &self->start_timeout_seconds) &&
         (!self->is_elastic ||
          read_timeout("HOROVOD_ELASTIC_TIMEOUT", 600, &self->elastic_timeout_seconds));
}

bool options_parse(char **argv, options *result) {
  *result = (options){.grace_seconds = 120,
                      .max_restarts = NOT_GIVEN,
                      .min_cooldown_seconds = 10,
                      .max_cooldown_seconds = 600};
  library_settings library = {
      .fusion_mb = NOT_GIVEN, .warning_seconds = NOT_GIVEN, .timeout_seconds = NOT_GIVEN};
  const char *shell = getenv("HALAYRUN_REMOTE_SHELL");

  const flag flags[] = {
      {"num-proc", "N", "or -np: the ranks (all slots)", .integer = &result->ranks, .min = 1},
      {"hosts", "A:N,B:N", "or -H: hosts and their slots (Slurm's, or this host)",
       .text = &result->host_text},
      {"hostfile", "FILE", "lines of HOST slots=N, or HOST:N", .text = &result->hostfile},
      {"ssh-port", "PORT", "or -p", .integer = &result->ssh_port, .min = 1},
      {"ssh-identity-file", "FILE", "or -i", .text = &result->ssh_identity},
      {"remote-shell", "COMMAND", "in place of ssh or srun", .text = &shell},
      {"network-interface", "NAMES", "for MPI and NCCL; may be repeated", .text = NULL},
      {"env", "NAME[=VALUE]", "or -x: a variable for the ranks; may be repeated", .text = NULL},
      {"start-timeout", "S", "for hosts to answer, and again for ranks to start (30)",
       .number = &result->start_timeout_seconds},
      {"host-timeout", "S", "a host that is silent for this long is lost (60; elastic: 10)",
       .integer = &result->host_timeout_seconds, .min = MIN_SILENCE_SECONDS},
      {"grace-period", "S", "the ranks' time to save after SIGTERM (120)",
       .number = &result->grace_seconds},
      {"max-restarts", "K", "or --reset-limit: restart up to K times (0; elastic: no limit)",
       .integer = &result->max_restarts},
      {"min-np", "N", "go on without lost hosts while N slots remain",
       .integer = &result->min_ranks, .min = 1},
      {"elastic", NULL, "follow the hosts as they fail, come and go",
       .is_set = &result->is_elastic},
      {"max-np", "N", "elastic: the most ranks (-np, or with a script no limit)",
       .integer = &result->max_ranks, .min = 1},
      {"host-discovery-script", "COMMAND", "elastic: prints the hosts, and is run every second",
       .text = &result->discovery_script},
      {"slots-per-host", "N", "for hosts that state no slots", .integer = &result->slots_per_host,
       .min = 1},
      {"elastic-timeout", "S", "elastic: how long to wait for --min-np slots (600)",
       .number = &result->elastic_timeout_seconds},
      {COOLDOWN_FLAG, "MIN MAX", "elastic: seconds to leave a failed host out (10 600)",
       .text = NULL},
      {"no-spares", NULL, "keep no Python processes ready for a restart",
       .is_set = &result->has_no_spares},
      {"output-filename", "DIR", "also append to DIR/rank.N/stdout and stderr",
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
      {"mpi-args", "WORDS", "more arguments for mpirun", .text = NULL},
      {"mpirun", "PATH", "(the site's, or else Halay's own)", .text = &result->mpirun},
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
  if (!parse_arguments(&spec, argv, result)) return false;
  for (size_t i = 0; i < result->mpi_arguments.count; i++)
    result->is_unbound |= matches("?(-)-bind-to", result->mpi_arguments.items[i]);
  /* NCCL takes no subnets. The second '=' makes NCCL match whole names instead of prefixes. */
  if (result->interfaces && !strchr(result->interfaces, '/'))
    strlist_add(&result->variables, "NCCL_SOCKET_IFNAME==%s", result->interfaces);
  return check_combination(result) && fill_in_defaults(result) &&
         add_settings(&library, &result->variables) &&
         (!shell || strlist_split(&result->remote_shell, shell, "--remote-shell"));
}

bool options_set_visible_devices(const options *self) {
  for (size_t i = 0; i < self->variables.count; i++)
    if (starts_with(self->variables.items[i], "CUDA_VISIBLE_DEVICES=")) return true;
  return false;
}
