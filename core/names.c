#include "core/names.h"

#include <stdio.h>
#include <string.h>

halay_status names_find(const char *what, const char *name, const char *const *names, size_t count,
                        size_t *index) {
  if (!name) return FAIL(HALAY_ERROR_ARGUMENT, "the name of the %s is NULL", what);
  for (*index = 0; *index < count; ++*index)
    if (names[*index] && strcmp(names[*index], name) == 0) return HALAY_OK;

  char known[ERROR_TEXT_BYTES / 2] = "";
  for (size_t i = 0; i < count; i++) {
    size_t used = strlen(known);
    if (names[i]) snprintf(known + used, sizeof known - used, "%s%s", used ? ", " : "", names[i]);
  }
  return FAIL(HALAY_ERROR_ARGUMENT, "unknown %s '%.200s'; the known ones are: %s", what, name,
              known);
}
