#include "launch/common/strings.h"

#include "cli/errors.h"

#include <ctype.h>
#include <fnmatch.h>
#include <popt.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

static __attribute__((noreturn)) void run_out_of_memory(void) {
  halay_fail(HALAY_ERROR_RESOURCE, "out of memory");
  exit_with_error();
}

void *reallocate(void *memory, size_t bytes) {
  void *moved = realloc(memory, bytes);
  if (!moved) run_out_of_memory();
  return moved;
}

static char *vformat_string(const char *format, va_list values) {
  char *text = NULL;
  if (vasprintf(&text, format, values) < 0) run_out_of_memory();
  return text;
}

char *format_string(const char *format, ...) {
  va_list values;
  va_start(values, format);
  char *text = vformat_string(format, values);
  va_end(values);
  return text;
}

void strlist_add(strlist *self, const char *format, ...) {
  self->items = reallocate(self->items, (self->count + 2) * sizeof *self->items);
  va_list values;
  va_start(values, format);
  self->items[self->count++] = vformat_string(format, values);
  va_end(values);
  self->items[self->count] = NULL;
}

void strlist_extend(strlist *self, const char *const *items) {
  for (; items && *items; items++) strlist_add(self, "%s", *items);
}

void strlist_add_variable_names(strlist *self, char *const *variables) {
  for (; variables && *variables; variables++)
    strlist_add(self, "%.*s", (int)strcspn(*variables, "="), *variables);
}

void strlist_add_path_dirs(strlist *self) {
  for (const char *rest = getenv("PATH"); rest && *rest; rest += *rest == ':') {
    int length = (int)strcspn(rest, ":");
    if (length > 0) strlist_add(self, "%.*s", length, rest);
    rest += length;
  }
}

void strlist_clear(strlist *self) {
  for (size_t i = 0; i < self->count; i++) free(self->items[i]);
  free(self->items);
  *self = (strlist){0};
}

bool strlist_split(strlist *self, const char *text, const char *origin) {
  /* popt drops an empty argument, so the flag before it would take the next one as its value. */
  if (fnmatch("?(*[[:space:]])@(''|\"\")?([[:space:]]*)", text, FNM_EXTMATCH) == 0)
    return fail("%s cannot have an empty argument", origin);
  /* popt accepts an unclosed quote, which shows when it swallows an appended ".". */
  char *marked = format_string("%s .", text);
  int count = 0;
  const char **items = NULL;
  if (poptParseArgvString(marked, &count, &items) != 0) run_out_of_memory();
  bool is_closed = strcmp(items[count - 1], ".") == 0;
  for (int i = 0; i < count - 1; i++) strlist_add(self, "%s", items[i]);
  free(items);
  free(marked);
  return is_closed || fail("%s has a quote or an escape that is never closed", origin);
}

char *strlist_join(const strlist *self, const char *separator) {
  size_t bytes = 1;
  for (size_t i = 0; i < self->count; i++) bytes += strlen(self->items[i]) + strlen(separator);
  char *text = allocate(bytes, 1);
  char *end = text;
  for (size_t i = 0; i < self->count; i++)
    end = stpcpy(stpcpy(end, i ? separator : ""), self->items[i]);
  return text;
}

static bool is_shell_safe(const char *word) {
  for (const char *character = word; *character; character++)
    if (!isalnum((unsigned char)*character) && !strchr("_-+=/.,:@", *character)) return false;
  return *word;
}

char *strlist_shell_quote(const strlist *self) {
  strlist quoted = {0};
  for (size_t i = 0; i < self->count; i++) {
    const char *word = self->items[i];
    char *inside = allocate(4 * strlen(word) + 1, 1);
    for (char *end = inside; *word; word++)
      end = *word == '\'' ? stpcpy(end, "'\\''") : mempcpy(end, word, 1);
    strlist_add(&quoted, is_shell_safe(inside) ? "%s" : "'%s'", inside);
    free(inside);
  }
  char *text = strlist_join(&quoted, " ");
  strlist_clear(&quoted);
  return text;
}

bool starts_with(const char *text, const char *prefix) {
  return strncmp(text, prefix, strlen(prefix)) == 0;
}
