#include "core/json.h"

#include "core/os/files.h"
#include "core/text_file.h"
#include "core/utf8.h"

#include <stdlib.h>
#include <unistd.h>

halay_status json_file_read_text(const char *path, size_t max_mib, char **text) {
  int file = -1;
  *text = NULL;
  TRY(file_open(path, &file, &(uint64_t){0}));
  close(file);
  return text_file_read(path, max_mib, text);
}

halay_status json_parse_object(const char *path, const char *text, size_t bytes, json_t **root) {
  json_error_t error;
  /* When memory runs out, Jansson may report a syntax error, or drop a character and succeed. So
   * the text is parsed twice, and the two results must agree. */
  errno = 0;
  *root = NULL;
  json_auto_t *parsed = json_loadb(text, bytes, JSON_REJECT_DUPLICATES, &error);
  json_auto_t *again = json_loadb(text, bytes, JSON_REJECT_DUPLICATES, NULL);
  bool is_repeatable = parsed ? json_equal(parsed, again) : !again && errno != ENOMEM;
  if (!is_repeatable) return OUT_OF_MEMORY(path);
  if (!parsed) return FAIL(HALAY_ERROR_FILE, "%.2000s, line %d: %s", path, error.line, error.text);
  if (!json_is_object(parsed))
    return FAIL(HALAY_ERROR_FILE, "%.2000s holds a list, but must hold an object, in braces", path);
  *root = json_incref(parsed);
  return HALAY_OK;
}

halay_status json_file_read(const char *path, json_t **root) {
  char *text = NULL;
  *root = NULL;
  TRY(json_file_read_text(path, MAX_JSON_MIB, &text));
  halay_status status = json_parse_object(path, text, strlen(text), root);
  free(text);
  return status;
}

halay_status json_take(json_t *object, const char *format, ...) {
  json_error_t error;
  va_list destinations;
  va_start(destinations, format);
  errno = 0;
  int failed = json_vunpack_ex(object, &error, 0, format, destinations);
  va_end(destinations);
  if (failed && errno == ENOMEM) return OUT_OF_MEMORY("reading JSON");
  return failed ? FAIL(HALAY_ERROR_FILE, "%s", error.text) : HALAY_OK;
}

json_t *json_with_field(json_t *object, const char *key, json_t *value) {
  if (json_object_set_new(object, key, value) == 0) return object;
  json_decref(object);
  return NULL;
}

json_t *json_with_item(json_t *array, json_t *value) {
  if (json_array_append_new(array, value) == 0) return array;
  json_decref(array);
  return NULL;
}

/* When memory runs out, Jansson may leave out a key, so the text is parsed back and compared. */
char *json_to_text(const json_t *root, size_t flags) {
  char *text = json_dumps(root, flags);
  json_auto_t *again = text ? json_loads(text, 0, NULL) : NULL;
  if (json_equal(root, again)) return text;
  free(text);
  return NULL;
}

void json_quote(const char *text, char *quoted) {
  /* The timeline quotes a name for every event. Most names need no escapes, and skip Jansson's
   * allocations. */
  const char *plain = text;
  while (*plain >= ' ' && *plain <= '~' && *plain != '"' && *plain != '\\') plain++;
  if (!*plain) {
    stpcpy(stpcpy(stpcpy(quoted, "\""), text), "\"");
    return;
  }
  size_t capacity = 6 * strlen(text) + 2;
  char *end = quoted;
  while (*text) {
    int length = utf8_read(text, &(uint32_t){0});
    end = length ? mempcpy(end, text, (size_t)length) : stpcpy(end, "\xef\xbf\xbd");
    text += length ? length : 1;
  }
  json_auto_t *string = json_stringn_nocheck(quoted, (size_t)(end - quoted));
  quoted[json_dumpb(string, quoted, capacity, JSON_ENCODE_ANY)] = '\0';
}
