/* JSON files as people save them: with a byte-order mark, in UTF-16, with any line ending, with
 * comments, or with a comma after the last item. */
#ifndef HALAY_CORE_JSON_FILE_H
#define HALAY_CORE_JSON_FILE_H

#include "core/status.h"

#include <jansson.h>

enum { MAX_JSON_MIB = 100 };

/* As plain UTF-8, with spaces in place of what is forgiven. The caller frees it, on failure too. */
halay_status json_file_read_text(const char *path, char **text);
/* The top must be an object. `path` is for messages. */
halay_status json_parse_object(const char *path, const char *text, size_t bytes, json_t **root);
/* Both. */
halay_status json_file_read(const char *path, json_t **root);

/* json_dumps. NULL means that memory ran out. */
char *json_to_text(const json_t *root, size_t flags);

/* json_unpack, whose failure is HALAY_ERROR_FILE. */
halay_status json_take(json_t *object, const char *format, ...);

#endif
