/* Reads environment variables as job scripts really set them. Case, surrounding spaces and a stray
 * CR are accepted, and an empty variable counts as unset. */
#pragma once

#include "core/status.h"

#include <stdbool.h>

enum { VALUE_BYTES = 4096 };

/* Returns whether the variable is set. */
bool environment_text(const char *variable, char value[VALUE_BYTES]);

/* Returns NaN unless the whole text is a number. The decimal separator is '.' in any locale. */
double parse_number(const char *text);

enum { NUMBER_BYTES = 32 };

/* The inverse of parse_number. Uses 15 digits if they are exact, else 17. Returns `text`. */
const char *format_number(double value, char text[NUMBER_BYTES]);

/* Returns whether a variable starts with `prefix` but is not in `known`, which ends with NULL. If
 * so, `message` names that variable and the most similar known one. */
bool environment_find_unknown(const char *prefix, const char *const *known,
                              char message[VALUE_BYTES]);
