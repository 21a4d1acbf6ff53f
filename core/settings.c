#include "core/settings.h"

#include "core/names.h"
#include "core/util.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

const char *const device_names[] = {"cpu", "cuda", "auto", "deferred"};
const char *const transport_names[] = {"auto", "shared-memory", "messages", "nccl"};
const char *const kernel_names[] = {"auto", "reference", "avx2", "avx512", "neon"};

static const char *const variables[] = {"HALAY_TRANSPORT",
                                        "HALAY_KERNELS",
                                        "HALAY_THREADS",
                                        "HALAY_TIMEOUT_SECONDS",
                                        "HALAY_STALL_WARNING_SECONDS",
                                        "HALAY_FUSION_BYTES",
                                        "HALAY_REPLICA_CHECK",
                                        "HALAY_TIMELINE",
                                        "HALAY_SUMMARY",
                                        "HALAY_EXIT_ON_ABORT",
                                        "HALAY_LOG_LEVEL",
                                        "HALAY_RANK" /* halayrun sets it */,
                                        "HALAY_REFERENCE_DIR" /* used only by the tests */,
                                        NULL};

/* Where a setting may come from, in order of precedence. */
typedef struct origin {
  const char *field, *variable, *horovod;
} origin;

/* Returns the name of the variable that is set, or NULL if neither is. */
static const char *read_variable(origin from, char value[VALUE_BYTES]) {
  if (environment_text(from.variable, value)) return from.variable;
  return environment_text(from.horovod, value) ? from.horovod : NULL;
}

/* Changes only ASCII letters, whatever the locale. */
static void to_lower_case(char *text) {
  for (char *letter = text; *letter; letter++)
    if (*letter >= 'A' && *letter <= 'Z') *letter += 'a' - 'A';
}

/* Leaves `choice` alone if the setting is absent. */
static halay_status read_choice(origin from, const char *given, const char *const *names,
                                size_t count, size_t *choice) {
  char value[VALUE_BYTES];
  const char *source = given ? from.field : read_variable(from, value);
  if (!source) return HALAY_OK;
  if (!given) to_lower_case(value);
  char what[128];
  snprintf(what, sizeof what, "value of %s%s", given ? "halay_options." : "", source);
  return names_find(what, given ? given : value, names, count, choice);
}

static halay_status read_switch(origin from, const char *given, bool *result) {
  static const char *const names[] = {"off", "on", "0", "1", "false", "true", "no", "yes"};
  size_t choice = *result;
  TRY(read_choice(from, given, names, LENGTH(names), &choice));
  *result = choice % 2;
  return HALAY_OK;
}

typedef struct range {
  const char *expected;
  double limit;
  bool whole;
} range;

/* Leaves `result` alone if the setting is absent or zero. */
static halay_status read_number(origin from, range allowed, double given, double *result) {
  char text[VALUE_BYTES];
  const char *source = given != 0 ? from.field : read_variable(from, text);
  if (!source) return HALAY_OK;
  if (given != 0) snprintf(text, sizeof text, "%g", given);
  double number = given != 0 ? given : parse_number(text);
  if (!(number >= 0 && number <= allowed.limit) || (allowed.whole && number != floor(number)))
    return FAIL(HALAY_ERROR_ARGUMENT,
                "%s%s is '%.100s', but must be %s from 0 (the default) to %.0f",
                given != 0 ? "halay_options." : "", source, text, allowed.expected, allowed.limit);
  if (number > 0) *result = number;
  return HALAY_OK;
}

/* No environment variable sets the device, because the program must know where its tensors are. */
static halay_status read_device(const char *given, settings *result) {
  static const char prefix[] = "cuda:";
  size_t choice = DEVICE_CPU;
  if (given && strncmp(given, prefix, strlen(prefix)) == 0) {
    const char *digits = given + strlen(prefix);
    size_t length = strspn(digits, "0123456789");
    if (length == 0 || length > 4 || digits[length] != '\0')
      return FAIL(HALAY_ERROR_ARGUMENT,
                  "halay_options.device is '%.100s', but a GPU is named as in 'cuda:0'", given);
    result->gpu_index = (int)strtol(digits, NULL, 10);
    choice = DEVICE_CUDA;
  } else if (given &&
             names_find("device", given, device_names, DEVICE_CHOICES, &choice) != HALAY_OK) {
    return FAIL(HALAY_ERROR_ARGUMENT,
                "halay_options.device is '%.100s', but must be cpu, cuda, cuda:N, auto or deferred",
                given);
  }
  result->device = (device_choice)choice;
  return HALAY_OK;
}

static halay_status read_hardware(const halay_options *options, settings *result) {
  double threads = 0;
  size_t transport = TRANSPORT_AUTO;
  size_t kernels = KERNELS_AUTO;
  TRY(read_device(options->device, result));
  TRY(read_number((origin){"threads", "HALAY_THREADS", NULL},
                  (range){"a whole number", MAX_THREADS, true}, (double)options->threads,
                  &threads));
  TRY(read_choice((origin){"transport", "HALAY_TRANSPORT", NULL}, options->transport,
                  transport_names, TRANSPORT_CHOICES, &transport));
  TRY(read_choice((origin){"kernels", "HALAY_KERNELS", NULL}, options->kernels, kernel_names,
                  KERNEL_CHOICES, &kernels));
  result->threads = (int)threads;
  result->transport = (transport_choice)transport;
  result->kernels = (kernel_choice)kernels;
  return HALAY_OK;
}

/* In a variable, 0 means no deadline, as in Horovod. In halay_options 0 means unset, so there
 * INFINITY means no deadline. */
static halay_status read_deadline(origin from, double given, double *result) {
  char text[VALUE_BYTES];
  const char *source = given != 0 ? from.field : read_variable(from, text);
  if (!source) return HALAY_OK;
  double seconds = given != 0 ? given : parse_number(text);
  if (seconds >= 0) {
    *result = seconds > 0 ? seconds : INFINITY;
    return HALAY_OK;
  }
  return FAIL(HALAY_ERROR_ARGUMENT,
              "%s%s is '%.100s', but must be a number of seconds, or %s for no deadline",
              given != 0 ? "halay_options." : "", source,
              given != 0 ? format_number(given, text) : text, given != 0 ? "INFINITY" : "0");
}

static halay_status read_timeouts(const halay_options *options, timeouts *result) {
  static const range seconds = {"a number of seconds", 1e9, false};
  bool is_quiet = false;
  TRY(read_switch((origin){.horovod = "HOROVOD_STALL_CHECK_DISABLE"}, NULL, &is_quiet));
  if (is_quiet) *result = (timeouts){INFINITY, INFINITY};
  TRY(read_deadline((origin){"timeout_seconds", "HALAY_TIMEOUT_SECONDS",
                             is_quiet ? NULL : "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS"},
                    options->timeout_seconds, &result->timeout_seconds));
  return read_number((origin){"stall_warning_seconds", "HALAY_STALL_WARNING_SECONDS",
                              is_quiet ? NULL : "HOROVOD_STALL_CHECK_TIME_SECONDS"},
                     seconds, options->stall_warning_seconds, &result->warning_seconds);
}

static halay_status read_fusion(const halay_options *options, settings *result) {
  static const origin from = {"fusion_bytes", "HALAY_FUSION_BYTES", "HOROVOD_FUSION_THRESHOLD"};
  char text[VALUE_BYTES];
  /* In Horovod, 0 turns fusion off. */
  bool is_off = read_variable(from, text) == from.horovod && parse_number(text) == 0;
  double bytes = is_off ? 1 : (double)result->fusion_bytes;
  TRY(read_number(from, (range){"a whole number", 1e12, true}, (double)options->fusion_bytes,
                  &bytes));
  result->fusion_bytes = (size_t)bytes;
  return HALAY_OK;
}

static halay_status read_log_level(const halay_options *options, logger *log) {
  /* The first four are in the order of halay_log_level. Only Horovod has the last two. */
  static const char *const names[] = {"debug", "info", "warning", "error", "trace", "fatal"};
  size_t choice = HALAY_LOG_INFO;
  TRY(read_choice((origin){"log_level", "HALAY_LOG_LEVEL", "HOROVOD_LOG_LEVEL"}, options->log_level,
                  names, LENGTH(names), &choice));
  if (choice > HALAY_LOG_ERROR)
    choice = strcmp(names[choice], "trace") == 0 ? HALAY_LOG_DEBUG : HALAY_LOG_ERROR;
  log->lowest = (halay_log_level)choice;
  return HALAY_OK;
}

static halay_status read_timeline(const halay_options *options, char path[VALUE_BYTES]) {
  if (options->timeline) {
    if (snprintf(path, VALUE_BYTES, "%s", options->timeline) < VALUE_BYTES) return HALAY_OK;
    return FAIL(HALAY_ERROR_ARGUMENT, "halay_options.timeline is longer than %d bytes",
                VALUE_BYTES - 1);
  }
  if (environment_text("HALAY_TIMELINE", path)) return HALAY_OK;
  /* In Horovod, DYNAMIC means that the program starts the timeline itself. */
  if (!environment_text("HOROVOD_TIMELINE", path) || strcmp(path, "DYNAMIC") == 0) path[0] = '\0';
  return HALAY_OK;
}

settings settings_defaults(void) {
  return (settings){.gpu_index = -1,
                    .timeouts = {.warning_seconds = 60, .timeout_seconds = 600},
                    .fusion_bytes = 64 * MIB,
                    .checks_replicas = true,
                    .log.lowest = HALAY_LOG_INFO};
}

halay_status settings_read(const halay_options *options, settings *result) {
  result->log.function = options->log;
  result->log.user = options->log_user;
  result->should_cancel = options->should_cancel;
  result->cancel_user = options->cancel_user;
  TRY(read_timeouts(options, &result->timeouts));
  TRY(read_log_level(options, &result->log));
  TRY(read_hardware(options, result));
  TRY(read_fusion(options, result));
  TRY(read_timeline(options, result->timeline));
  TRY(read_switch((origin){"replica_check", "HALAY_REPLICA_CHECK", NULL}, options->replica_check,
                  &result->checks_replicas));
  TRY(read_switch((origin){"exit_on_abort", "HALAY_EXIT_ON_ABORT", NULL}, options->exit_on_abort,
                  &result->exits_on_abort));
  return read_switch((origin){"summary", "HALAY_SUMMARY", NULL}, options->summary,
                     &result->prints_summary);
}

void settings_warn_of_misspelling(const settings *self) {
  char message[VALUE_BYTES];
  if (environment_text("HALAY_DEVICE", message))
    log_write(&self->log, HALAY_LOG_WARNING,
              "HALAY_DEVICE is not a setting, and is ignored; the program chooses with "
              "halay_options.device");
  else if (environment_find_unknown("HALAY_", variables, message))
    log_write(&self->log, HALAY_LOG_WARNING, "%s", message);
}
