#include "runtime/patterns.h"

#include <halay/param.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static halay_status compile(regex_t *compiled, const char *pattern, size_t index) {
  if (!pattern) return FAIL(HALAY_ERROR_ARGUMENT, "pattern %zu is NULL", index);
  /* regcomp recurses on nesting, so the length bounds its stack. */
  if (strlen(pattern) > HALAY_MAX_NAME_BYTES)
    return FAIL(HALAY_ERROR_ARGUMENT, "pattern %zu is longer than %d bytes", index,
                HALAY_MAX_NAME_BYTES);
  int error = regcomp(compiled, pattern, REG_EXTENDED | REG_NOSUB);
  if (!error) return HALAY_OK;
  if (error == REG_ESPACE) return OUT_OF_MEMORY("name patterns");
  char reason[128];
  regerror(error, compiled, reason, sizeof reason);
  return FAIL(HALAY_ERROR_ARGUMENT, "pattern '%s' is not a POSIX extended expression: %s", pattern,
              reason);
}

halay_status patterns_replace(pattern_list *self, const char *const *patterns, size_t count) {
  pattern_list fresh = {.compiled = count ? calloc(count, sizeof(regex_t)) : NULL};
  if (count && !fresh.compiled) return OUT_OF_MEMORY("name patterns");
  for (; fresh.count < count; fresh.count++) {
    halay_status status = compile(&fresh.compiled[fresh.count], patterns[fresh.count], fresh.count);
    if (status == HALAY_OK) continue;
    patterns_clear(&fresh);
    return status;
  }
  patterns_clear(self);
  *self = fresh;
  return HALAY_OK;
}

void patterns_clear(pattern_list *self) {
  for (size_t i = 0; i < self->count; i++) regfree(&self->compiled[i]);
  free(self->compiled);
  *self = (pattern_list){0};
}

bool patterns_match(const pattern_list *self, const char *name) {
  char bare[HALAY_MAX_NAME_BYTES + 1];
  snprintf(bare, sizeof bare, "%s", name);
  char *colon = strrchr(bare, ':');
  if (colon && colon[1] && colon[1 + strspn(colon + 1, "0123456789")] == '\0') *colon = '\0';
  for (size_t i = 0; i < self->count; i++)
    if (regexec(&self->compiled[i], bare, 0, NULL, 0) == 0) return true;
  return false;
}
