/* Files and folders. Each failure is HALAY_ERROR_FILE, and names the path. */
#ifndef HALAY_CORE_OS_FILES_H
#define HALAY_CORE_OS_FILES_H

#include "core/status.h"

#include <errno.h>
#include <limits.h>
#include <stdbool.h>
#include <string.h>

/* After a system call has failed. */
#define CANNOT(verb, path)                                                                         \
  FAIL(HALAY_ERROR_FILE, "cannot %s %.2000s: %s", verb, path, strerror(errno))

halay_status path_join(const char *folder, const char *name, char path[PATH_MAX]);
bool path_exists(const char *path);
bool path_is_folder(const char *path);
/* False unless both exist. */
bool paths_are_same(const char *a, const char *b);

/* For reading. Refuses all but a regular file, since a pipe could block for ever. */
halay_status file_open(const char *path, int *file, uint64_t *bytes);
halay_status file_read_at(int file, const char *path, uint64_t at, void *to, size_t bytes);
/* A new file, which is on the disk when this returns. */
halay_status file_write(const char *path, const void *data, size_t bytes);

/* With any missing parents. */
halay_status folder_make(const char *path);
/* Puts its entries on the disk. */
halay_status folder_sync(const char *path);
/* With the files in it, as far as that goes. It follows no link. */
void folder_remove(const char *path);

#endif
