#include "core/text_file.h"

#include "core/os/files.h"
#include "core/utf8.h"
#include "core/util.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

static halay_status read_utf8(int file, const char *path, size_t max_mib, char **text) {
  /* A pipe has no size in advance. One byte beyond the limit shows that a file is too large. */
  struct stat info;
  bool has_size = fstat(file, &info) == 0 && S_ISREG(info.st_mode);
  size_t capacity = min_size(has_size ? (size_t)info.st_size : SIZE_MAX, max_mib * MIB) + 1;
  *text = calloc(capacity + 1, 1);
  if (!*text) return OUT_OF_MEMORY("a file");
  size_t bytes = 0;
  for (ssize_t got = -1; got != 0 && bytes < capacity;) {
    got = read(file, *text + bytes, capacity - bytes);
    if (got < 0 && errno != EINTR) return CANNOT("read", path);
    if (got > 0) bytes += (size_t)got;
  }
  if (bytes > max_mib * MIB)
    return FAIL(HALAY_ERROR_FILE, "%.2000s is larger than %zu MiB", path, max_mib);
  if (strlen(*text) == bytes && is_utf8(*text)) return HALAY_OK;
  return FAIL(HALAY_ERROR_FILE,
              "%.2000s is not a text file, or its encoding is not UTF-8; save it as UTF-8", path);
}

static void normalize(char *text) {
  char *to = text;
  for (const char *from = text + (strncmp(text, "\xef\xbb\xbf", 3) == 0 ? 3 : 0); *from; from++)
    if (*from != '\r')
      *to++ = *from;
    else if (from[1] != '\n')
      *to++ = '\n';
  *to = '\0';
}

halay_status text_file_read(const char *path, size_t max_mib, char **text) {
  *text = NULL;
  int file = open(path, O_RDONLY | O_CLOEXEC);
  if (file < 0) return CANNOT("open", path);
  halay_status status = read_utf8(file, path, max_mib, text);
  close(file);
  if (status == HALAY_OK) {
    normalize(*text);
  } else {
    free(*text);
    *text = NULL;
  }
  return status;
}
