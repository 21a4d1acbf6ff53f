/* Files and folders. Each failure is HALAY_ERROR_FILE, and names the path. */
#pragma once

#include "core/status.h"

#include <errno.h>
#include <limits.h>
#include <stdbool.h>
#include <string.h>

/* Fails with the text of errno, so use it straight after the system call. */
#define CANNOT(verb, path)                                                                         \
  FAIL(HALAY_ERROR_FILE, "cannot %s %.2000s: %s", verb, path, strerror(errno))

halay_status path_join(const char *folder, const char *name, char path[PATH_MAX]);
bool path_exists(const char *path);
bool path_is_folder(const char *path);
/* Returns false unless both paths exist. */
bool paths_are_same(const char *a, const char *b);

/* Opens a file for reading. Refuses all but a regular file, since a pipe could block for ever. */
halay_status file_open(const char *path, int *file, uint64_t *bytes);
halay_status file_read_at(int file, const char *path, uint64_t at, void *to, size_t bytes);
/* Creates a new file, which is synced to the disk when this returns. */
halay_status file_write(const char *path, const void *data, size_t bytes);
/* Replaces the contents of a file in memory, and reuses its pages. */
halay_status file_overwrite(const char *path, const void *data, size_t bytes);

/* Also makes any missing parents. */
halay_status folder_make(const char *path);
/* Syncs the folder's entries to the disk. */
halay_status folder_sync(const char *path);
/* Removes the folder and the files in it. Ignores errors, and follows no symbolic link. */
void folder_remove(const char *path);
