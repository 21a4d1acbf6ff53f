#include "core/os/environment.h"

#include "core/util.h"

#include <ctype.h>
#include <locale.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

enum { MAX_NAME_BYTES = 64 };

bool environment_text(const char *variable, char value[VALUE_BYTES]) {
  const char *text = variable ? getenv(variable) : NULL;
  if (!text) return false;
  while (isspace((unsigned char)*text)) text++;
  snprintf(value, VALUE_BYTES, "%s", text);
  size_t length = strlen(value);
  while (length > 0 && isspace((unsigned char)value[length - 1])) value[--length] = '\0';
  return length > 0;
}

double parse_number(const char *text) {
  locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
  if (!plain) return NAN;
  char *end = NULL;
  double number = strtod_l(text, &end, plain);
  freelocale(plain);
  return *end == '\0' ? number : NAN;
}

const char *format_number(double value, char text[NUMBER_BYTES]) {
  locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
  locale_t callers = uselocale(plain);
  snprintf(text, NUMBER_BYTES, "%.15g", isnan(value) ? NAN : value);
  if (isfinite(value) && strtod(text, NULL) != value) snprintf(text, NUMBER_BYTES, "%.17g", value);
  uselocale(callers);
  if (plain) freelocale(plain);
  return text;
}

/* Scores the longest common subsequence of the two names, less the letters outside it. */
static int similarity(const char *name, size_t length, const char *known) {
  int common[MAX_NAME_BYTES + 1] = {0};
  for (const char *letter = known; *letter; letter++)
    for (size_t i = 0, diagonal = 0; i < length; i++) {
      int above = common[i + 1];
      int skipping = above > common[i] ? above : common[i];
      common[i + 1] = toupper((unsigned char)name[i]) == *letter ? (int)diagonal + 1 : skipping;
      diagonal = (size_t)above;
    }
  return 4 * common[length] - (int)length - (int)strlen(known);
}

bool environment_find_unknown(const char *prefix, const char *const *known,
                              char message[VALUE_BYTES]) {
  for (char **entry = environ; entry && *entry; entry++) {
    if (strncasecmp(*entry, prefix, strlen(prefix)) != 0) continue;
    size_t length = min_size(strcspn(*entry, "="), MAX_NAME_BYTES);
    const char *nearest = known[0];
    for (const char *const *name = known; *name; name++)
      if (similarity(*entry, length, *name) > similarity(*entry, length, nearest)) nearest = *name;
    if (!nearest || (strlen(nearest) == length && strncmp(*entry, nearest, length) == 0)) continue;
    snprintf(message, VALUE_BYTES, "%.*s is not a setting, and is ignored; the nearest is %s",
             (int)length, *entry, nearest);
    return true;
  }
  return false;
}
