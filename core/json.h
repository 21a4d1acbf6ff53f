/* Helpers around Jansson, which turn its failures into Halay's errors. */
#pragma once

#include "core/status.h"

#include <jansson.h>

enum { MAX_JSON_MIB = 100 };

/* As json_object_foreach, but declares `key` itself and gives no value. */
#define FOR_EACH_KEY(key, object)                                                                  \
  for (const char *(key) = json_object_iter_key(json_object_iter(object)); key;                    \
       (key) = json_object_iter_key(json_object_iter_next(object, json_object_key_to_iter(key))))

/* As text_file_read, but refuses a pipe, which could block this rank with no deadline. */
halay_status json_file_read_text(const char *path, size_t max_mib, char **text);
/* Parses strict JSON whose top level is an object, with no key twice and at most 2,048 levels of
 * nesting. `path` is used only in messages. */
halay_status json_parse_object(const char *path, const char *text, size_t bytes, json_t **root);
halay_status json_file_read(const char *path, json_t **root);
/* As json_unpack. A missing or mistyped field is HALAY_ERROR_FILE. */
halay_status json_take(json_t *object, const char *format, ...);

/* Both take ownership of the container and the value, and return the container. If memory runs out
 * or an argument is NULL, they return NULL, so a chain of calls needs only one check. */
json_t *json_with_field(json_t *object, const char *key, json_t *value);
json_t *json_with_item(json_t *array, json_t *value);

/* As json_dumps. Returns NULL if memory runs out. */
char *json_to_text(const json_t *root, size_t flags);
/* Writes `text` as a JSON string, with U+FFFD for each byte that is not UTF-8. `quoted` must hold
 * 6 * strlen(text) + 3 bytes, and is left empty if memory runs out. */
void json_quote(const char *text, char *quoted);
