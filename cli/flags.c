#include "cli/flags.h"

#include "cli/errors.h"

#include <errno.h>
#include <getopt.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_FLAGS = 32, FIRST_FLAG = 256, HELP = 'h', VERSION = 'V' };

static void print_help(const command *spec) {
  printf("%s\n\n", spec->usage);
  for (size_t i = 0; i < spec->flag_count; i++) {
    const flag *one = &spec->flags[i];
    char left[64];
    snprintf(left, sizeof left, "--%s %s", one->name, one->value ? one->value : "");
    printf("  %-30s %s\n", left, one->help);
  }
  printf("  --help, --version\n");
}

/* Reads the rank from the launcher's environment, so that --help works even if MPI cannot start. */
static bool is_first_rank(void) {
  const char *rank = getenv("OMPI_COMM_WORLD_RANK");
  if (!rank) rank = getenv("PMI_RANK");
  return !rank || strcmp(rank, "0") == 0;
}

static bool is_among(const char *text, const char *choices) {
  for (const char *choice = choices; *choice; choice += *choice == '|') {
    size_t length = strcspn(choice, "|");
    if (length == strlen(text) && strncmp(choice, text, length) == 0) return true;
    choice += length;
  }
  return false;
}

bool flag_set(const flag *one, const char *text) {
  char *end = NULL;
  errno = 0;
  if (one->is_set) {
    *one->is_set = true;
  } else if (one->integer) {
    *one->integer = strtoll(text, &end, 10);
    if (errno || end == text || *end || *one->integer < one->min)
      return fail("--%s is '%s', but must be a whole number from %" PRId64 " up", one->name, text,
                  one->min);
  } else if (one->number) {
    *one->number = strtod(text, &end);
    if (*end || !isfinite(*one->number) || *one->number <= 0)
      return fail("--%s is '%s', but must be a finite number above 0", one->name, text);
  } else {
    *one->text = text;
    if (!*text || (strchr(one->value, '|') && !is_among(text, one->value)))
      return fail("--%s is '%s', but must be %s", one->name, text, one->value);
  }
  return true;
}

/* getopt accepts any unique prefix of a flag. That is rejected here, because a flag added later
 * could make the prefix ambiguous and break scripts. */
static bool is_abbreviation(const char *argument, const char *name) {
  return name && strcspn(argument + 2, "=") != strlen(name);
}

bool flags_parse(const command *spec, int argc, char **argv) {
  struct option options[MAX_FLAGS + 3] = {{"help", no_argument, NULL, HELP},
                                          {"version", no_argument, NULL, VERSION}};
  for (size_t i = 0; i < spec->flag_count && i < MAX_FLAGS; i++)
    options[2 + i] =
        (struct option){spec->flags[i].name, spec->flags[i].value ? required_argument : no_argument,
                        NULL, FIRST_FLAG + (int)i};
  for (;;) {
    const char *argument = argv[optind];
    int index = -1;
    int found = getopt_long(argc, argv, "+:h", options, &index);
    if (found == -1) break;
    if (index >= 0 && is_abbreviation(argument, options[index].name))
      return fail("there is no %.*s; the nearest is --%s", (int)strcspn(argument, "="), argument,
                  options[index].name);
    if (found == HELP && is_first_rank()) print_help(spec);
    if (found == VERSION && is_first_rank()) printf("Halay %s\n", halay_version());
    if (found == HELP || found == VERSION) exit(EXIT_SUCCESS);
    if (found == ':') return fail("%s needs a value", argument);
    if (found < FIRST_FLAG) return fail("cannot make sense of %s; see --help", argument);
    if (!flag_set(&spec->flags[found - FIRST_FLAG], optarg)) return false;
  }
  return optind == argc || fail("unexpected argument '%s'; see --help", argv[optind]);
}
