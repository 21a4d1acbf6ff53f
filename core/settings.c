#include "core/settings.h"

#include "core/names.h"

#include <ctype.h>
#include <locale.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { DEFAULT_TIMEOUT_SECONDS = 600, VALUE_BYTES = 128 };

const char *const device_names[] = {"cpu", "cuda", "auto"};
const char *const transport_names[] = {"auto", "shared-memory", "messages", "nccl"};
const char *const kernel_names[] = {"auto", "reference", "avx2", "avx512", "neon"};

/* Variables often come from job scripts, so case, spaces and a stray CR are forgiven. */
static bool read_variable(const char *variable, char value[VALUE_BYTES]) {
  const char *text = getenv(variable);
  if (!text) return false;
  while (isspace((unsigned char)*text)) text++;
  snprintf(value, VALUE_BYTES, "%s", text);
  size_t length = strlen(value);
  while (length > 0 && isspace((unsigned char)value[length - 1])) value[--length] = '\0';
  for (char *letter = value; *letter; letter++)
    if (*letter >= 'A' && *letter <= 'Z') *letter += 'a' - 'A';
  return length > 0;
}

static halay_status read_choice(const char *field, const char *given, const char *variable,
                                const char *const *names, size_t count, size_t *choice) {
  char value[VALUE_BYTES];
  char what[VALUE_BYTES];
  *choice = 0;
  if (!given && !read_variable(variable, value)) return HALAY_OK;
  snprintf(what, sizeof what, "value of %s", given ? field : variable);
  return names_find(what, given ? given : value, names, count, choice);
}

/* The decimal point is a point, whatever locale the host program has chosen. */
static double parse_number(const char *text) {
  locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
  if (!plain) return NAN;
  char *end = NULL;
  double number = strtod_l(text, &end, plain);
  freelocale(plain);
  return *end == '\0' ? number : NAN;
}

typedef struct number_setting {
  const char *field, *variable, *expected;
  double limit;
  bool whole;
} number_setting;

/* Leaves `result` alone if the setting is absent or zero. */
static halay_status read_number(const number_setting *setting, double given, double *result) {
  char text[VALUE_BYTES];
  double number = given;
  if (given != 0)
    snprintf(text, sizeof text, "%g", given);
  else if (read_variable(setting->variable, text))
    number = parse_number(text);
  if (!(number >= 0 && number <= setting->limit) || (setting->whole && number != floor(number)))
    return FAIL(HALAY_ERROR_ARGUMENT, "%s is '%s', but must be %s from 0 (the default) to %.0f",
                given != 0 ? setting->field : setting->variable, text, setting->expected,
                setting->limit);
  if (number > 0) *result = number;
  return HALAY_OK;
}

/* No variable sets this: the program must know where its tensors are. */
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
  } else if (given) {
    while (choice < DEVICE_CHOICES && strcmp(given, device_names[choice]) != 0) choice++;
    if (choice == DEVICE_CHOICES)
      return FAIL(HALAY_ERROR_ARGUMENT,
                  "halay_options.device is '%.100s', but must be cpu, cuda, cuda:N or auto", given);
  }
  result->device = (device_choice)choice;
  return HALAY_OK;
}

settings settings_defaults(void) {
  return (settings){.gpu_index = -1, .timeout_seconds = DEFAULT_TIMEOUT_SECONDS};
}

halay_status settings_read(const halay_options *options, settings *result) {
  static const number_setting timeout = {"halay_options.timeout_seconds", "HALAY_TIMEOUT_SECONDS",
                                         "a number of seconds", 1e9, false};
  static const number_setting threads = {"halay_options.threads", "HALAY_THREADS", "a whole number",
                                         MAX_THREADS, true};
  result->log = (logger){options->log, options->log_user};
  double thread_count = 0;
  size_t transport = 0;
  size_t kernels = 0;
  TRY(read_number(&timeout, options->timeout_seconds, &result->timeout_seconds));
  TRY(read_device(options->device, result));
  TRY(read_number(&threads, (double)options->threads, &thread_count));
  TRY(read_choice("halay_options.transport", options->transport, "HALAY_TRANSPORT", transport_names,
                  TRANSPORT_CHOICES, &transport));
  TRY(read_choice("halay_options.kernels", options->kernels, "HALAY_KERNELS", kernel_names,
                  KERNEL_CHOICES, &kernels));
  result->threads = (int)thread_count;
  result->transport = (transport_choice)transport;
  result->kernels = (kernel_choice)kernels;
  return HALAY_OK;
}
