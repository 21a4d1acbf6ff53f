/* Reading environment variables as job scripts really set them: case, spaces and a stray CR are
 * forgiven, and an empty one is unset. */
#ifndef HALAY_CORE_OS_ENVIRONMENT_H
#define HALAY_CORE_OS_ENVIRONMENT_H

#include "core/status.h"

#include <stdbool.h>

enum { VALUE_BYTES = 4096 };

/* Returns whether it is set. */
bool environment_text(const char *variable, char value[VALUE_BYTES]);
/* ASCII only, whatever the locale. */
void to_lower_case(char *text);

/* NaN unless the whole text is a number. The decimal point is a point in any locale. */
double parse_number(const char *text);

enum { NUMBER_BYTES = 32 };

/* The reverse: short, where that loses nothing. Returns `text`. */
const char *format_number(double value, char text[NUMBER_BYTES]);

/* Describes the first variable that starts with `prefix` but is not among `known`, and the known
 * one nearest to it. Returns whether there is one. `known` ends with NULL. */
bool environment_find_unknown(const char *prefix, const char *const *known,
                              char message[VALUE_BYTES]);

#endif
