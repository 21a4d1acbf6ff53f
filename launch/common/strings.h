/* Strings and lists of strings. Every function ends the program when memory is short. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* A list owns its items, which end with NULL for execv. A zeroed struct is an empty list. */
typedef struct strlist {
  char **items;
  size_t count;
} strlist;

void *reallocate(void *memory, size_t bytes);
__attribute__((format(printf, 1, 2))) char *format_string(const char *format, ...);

__attribute__((format(printf, 2, 3))) void strlist_add(strlist *self, const char *format, ...);
void strlist_extend(strlist *self, const char *const *items);
#define STRLIST_ADD(self, ...) strlist_extend(self, (const char *const[]){__VA_ARGS__, NULL})
/* Adds the NAME of each NAME=VALUE. */
void strlist_add_variable_names(strlist *self, char *const *variables);
void strlist_add_path_dirs(strlist *self);
void strlist_clear(strlist *self);

/* Splits at spaces and honours quotes and backslashes, but expands nothing. */
bool strlist_split(strlist *self, const char *text, const char *origin);

/* The caller frees both results. A shell splits the quoted text back into the same items. */
char *strlist_join(const strlist *self, const char *separator);
char *strlist_shell_quote(const strlist *self);

bool starts_with(const char *text, const char *prefix);
