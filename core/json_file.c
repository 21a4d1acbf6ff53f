#include "core/json_file.h"

#include "core/os/files.h"
#include "core/util.h"

#include <ctype.h>
#include <errno.h>
#include <iconv.h>
#include <stdlib.h>
#include <unistd.h>

static halay_status read_bytes(const char *path, char **text, uint64_t *bytes) {
  int file = -1;
  TRY(file_open(path, &file, bytes));
  halay_status status = HALAY_OK;
  if (*bytes > MAX_JSON_MIB * MIB)
    status = FAIL(HALAY_ERROR_FILE, "%.2000s is larger than %d MiB", path, MAX_JSON_MIB);
  else
    *text = calloc(*bytes + 2, 1);
  if (status == HALAY_OK)
    status = *text ? file_read_at(file, path, 0, *text, *bytes) : OUT_OF_MEMORY("a file");
  close(file);
  return status;
}

static halay_status from_utf16(const char *path, char **text, uint64_t *bytes) {
  size_t left = *bytes;
  size_t room = 2 * left;
  char *utf8 = calloc(room + 1, 1);
  if (!utf8) return OUT_OF_MEMORY("a file");
  char *source = *text;
  char *end = utf8;
  iconv_t converter = iconv_open("UTF-8", "UTF-16");
  bool is_open = (intptr_t)converter != -1;
  bool is_converted = is_open && iconv(converter, &source, &left, &end, &room) != (size_t)-1;
  if (is_open) iconv_close(converter);
  free(*text);
  *text = utf8;
  *bytes = (uint64_t)(end - utf8);
  return is_converted
             ? HALAY_OK
             : FAIL(HALAY_ERROR_FILE, "%.2000s does not read as UTF-16; save it as UTF-8", path);
}

static char *end_of_string(char *at) {
  for (at++; *at && *at != '"'; at++) at += at[0] == '\\' && at[1];
  return at + (*at != '\0');
}

/* `at` itself if no comment starts there. */
static char *end_of_comment(char *at) {
  if (at[0] == '#' || strncmp(at, "//", 2) == 0) return at + strcspn(at, "\r\n");
  if (strncmp(at, "/*", 2) != 0) return at;
  char *end = strstr(at + 2, "*/");
  return end ? end + 2 : at + strlen(at);
}

/* Lines keep their numbers. */
static void blank_out_extras(char *text) {
  if (strncmp(text, "\xef\xbb\xbf", 3) == 0) memset(text, ' ', 3);
  for (char *at = strchr(text, '\r'); at; at = strchr(at, '\r')) *at = at[1] == '\n' ? ' ' : '\n';
  char *previous = NULL;
  for (char *at = text; *at;) {
    char *end = end_of_comment(at);
    if (end > at) {
      for (; at < end; at++) *at = *at == '\n' ? '\n' : ' ';
      continue;
    }
    if ((*at == '}' || *at == ']') && previous && *previous == ',') *previous = ' ';
    if (!isspace((unsigned char)*at)) previous = at;
    at = *at == '"' ? end_of_string(at) : at + 1;
  }
}

halay_status json_file_read_text(const char *path, char **text) {
  uint64_t bytes = 0;
  *text = NULL;
  TRY(read_bytes(path, text, &bytes));
  if (memcmp(*text, "\xff\xfe", 2) == 0 || memcmp(*text, "\xfe\xff", 2) == 0)
    TRY(from_utf16(path, text, &bytes));
  if (strlen(*text) != bytes) return FAIL(HALAY_ERROR_FILE, "%.2000s is not a text file", path);
  blank_out_extras(*text);
  return HALAY_OK;
}

halay_status json_parse_object(const char *path, const char *text, size_t bytes, json_t **root) {
  json_error_t error;
  /* Short of memory, Jansson may blame the text, or drop a character and go on. So two readings
   * must agree. */
  errno = 0;
  *root = json_loadb(text, bytes, JSON_REJECT_DUPLICATES, &error);
  json_t *again = json_loadb(text, bytes, JSON_REJECT_DUPLICATES, NULL);
  bool is_sound = *root ? json_equal(*root, again) : !again && errno != ENOMEM;
  json_decref(again);
  if (!is_sound) {
    json_decref(*root);
    *root = NULL;
    return OUT_OF_MEMORY(path);
  }
  if (!*root) return FAIL(HALAY_ERROR_FILE, "%.2000s, line %d: %s", path, error.line, error.text);
  if (json_is_object(*root)) return HALAY_OK;
  json_decref(*root);
  *root = NULL;
  return FAIL(HALAY_ERROR_FILE, "%.2000s holds a list, but must hold an object, in braces", path);
}

halay_status json_file_read(const char *path, json_t **root) {
  char *text = NULL;
  *root = NULL;
  halay_status status = json_file_read_text(path, &text);
  if (status == HALAY_OK) status = json_parse_object(path, text, strlen(text), root);
  free(text);
  return status;
}

/* Short of memory, Jansson may leave out a key, so the text is read back. */
char *json_to_text(const json_t *root, size_t flags) {
  char *text = json_dumps(root, flags);
  json_t *again = text ? json_loads(text, 0, NULL) : NULL;
  bool is_whole = json_equal(root, again);
  json_decref(again);
  if (is_whole) return text;
  free(text);
  return NULL;
}

halay_status json_take(json_t *object, const char *format, ...) {
  json_error_t error;
  va_list places;
  va_start(places, format);
  errno = 0;
  int failed = json_vunpack_ex(object, &error, 0, format, places);
  va_end(places);
  if (failed && errno == ENOMEM) return OUT_OF_MEMORY("reading JSON");
  return failed ? FAIL(HALAY_ERROR_FILE, "%s", error.text) : HALAY_OK;
}
