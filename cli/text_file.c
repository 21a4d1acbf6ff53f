#include "cli/text_file.h"

#include "cli/errors.h"

#include <errno.h>
#include <iconv.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_BYTES = 16 << 20 };

/* `text` has room for MAX_BYTES and one more. */
static bool read_bytes(const char *path, char *text, size_t *bytes) {
  FILE *file = fopen(path, "rb");
  if (!file) return fail("cannot open %s: %s", path, strerror(errno));
  *bytes = fread(text, 1, MAX_BYTES + 1, file);
  bool is_read = !ferror(file) || fail("cannot read %s: %s", path, strerror(errno));
  fclose(file);
  return is_read && (*bytes <= MAX_BYTES || fail("%s is larger than 16 MiB", path));
}

static bool convert_utf16(const char *path, char **text, size_t *bytes) {
  if (memcmp(*text, "\xff\xfe", 2) != 0 && memcmp(*text, "\xfe\xff", 2) != 0) return true;
  iconv_t converter = iconv_open("UTF-8", "UTF-16");
  if ((intptr_t)converter == -1) return fail("%s is UTF-16; save it as UTF-8", path);
  size_t room = 2 * *bytes;
  char *converted = allocate(room + 1, 1);
  char *from = *text;
  char *to = converted;
  bool is_valid = iconv(converter, &from, bytes, &to, &room) != (size_t)-1;
  iconv_close(converter);
  free(*text);
  *text = converted;
  *bytes = (size_t)(to - converted);
  return is_valid || fail("%s starts as UTF-16 but is not", path);
}

static void tidy(char *text) {
  char *to = text;
  for (const char *from = text + (strncmp(text, "\xef\xbb\xbf", 3) == 0 ? 3 : 0); *from; from++)
    if (*from != '\r')
      *to++ = *from;
    else if (from[1] != '\n')
      *to++ = '\n';
  *to = '\0';
}

char *text_file_read(const char *path) {
  char *text = allocate(MAX_BYTES + 1, 1);
  size_t bytes = 0;
  if (read_bytes(path, text, &bytes) && convert_utf16(path, &text, &bytes) &&
      (strlen(text) == bytes || fail("%s is not a text file", path))) {
    tidy(text);
    return text;
  }
  free(text);
  return NULL;
}
