/* Lists of strings, and their way into and out of a shell's spelling. */
#ifndef HALAY_LAUNCH_WORDS_H
#define HALAY_LAUNCH_WORDS_H

#include <stdbool.h>
#include <stddef.h>

/* Owns its items, which end with NULL as execv wants. Zero is the empty list. */
typedef struct words {
  char **items;
  size_t count;
} words;

/* Both end the program when memory is short. */
void *resize(void *memory, size_t bytes);
__attribute__((format(printf, 1, 2))) char *text_of(const char *format, ...);

__attribute__((format(printf, 2, 3))) void words_add(words *self, const char *format, ...);
void words_add_all(words *self, const char *const *until_null);
#define WORDS_ADD(self, ...) words_add_all(self, (const char *const[]){__VA_ARGS__, NULL})
/* Adds the folders of the PATH. */
void words_add_path(words *self);
void words_clear(words *self);

/* Splits at spaces and honours quotes and backslashes, but expands nothing. */
bool words_split(words *self, const char *text, const char *origin);

/* The caller frees these. A shell reads the second back as the same words. */
char *words_join(const words *self, const char *separator);
char *words_quote(const words *self);

bool starts_with(const char *text, const char *prefix);

#endif
