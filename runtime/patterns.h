/* A list of regular expressions that picks tensors by name. All zeros is an empty one. */
#ifndef HALAY_RUNTIME_PATTERNS_H
#define HALAY_RUNTIME_PATTERNS_H

#include "core/status.h"

#include <regex.h>
#include <stdbool.h>

typedef struct pattern_list {
  regex_t *compiled;
  size_t count;
} pattern_list;

/* Leaves the list as it was on an error. */
halay_status patterns_replace(pattern_list *self, const char *const *patterns, size_t count);
void patterns_clear(pattern_list *self);

/* TensorFlow's ":0" at the end of a name is ignored. */
bool patterns_match(const pattern_list *self, const char *name);

#endif
