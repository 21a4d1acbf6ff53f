/* Command-line flags, described once for both parsing and --help. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Exactly one of `is_set`, `text`, `integer` and `number` is not NULL. It gets the flag's value. */
typedef struct flag {
  const char *name;
  const char *value; /* what --help shows after the name; "a|b" allows only a or b */
  const char *help;
  bool *is_set;
  const char **text;
  int64_t *integer; /* at least `min` */
  double *number;   /* finite and above 0 */
  int64_t min;
} flag;

typedef struct command {
  const char *usage;
  const flag *flags;
  size_t flag_count;
} command;

/* --help and --version print and exit. A bad argument returns false, with the reason in
 * halay_last_error(). */
bool flags_parse(const command *spec, int argc, char **argv);

/* Checks one flag's value and stores it, for a program that finds the flags in argv by itself. */
bool flag_set(const flag *one, const char *text);
