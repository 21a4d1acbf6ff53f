#include "core/os/files.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

halay_status path_join(const char *folder, const char *name, char path[PATH_MAX]) {
  if (snprintf(path, PATH_MAX, "%s/%s", folder, name) < PATH_MAX) return HALAY_OK;
  return FAIL(HALAY_ERROR_FILE, "the path %.200s... is longer than %d bytes", folder, PATH_MAX - 1);
}

bool path_exists(const char *path) { return access(path, F_OK) == 0; }

bool path_is_folder(const char *path) {
  struct stat facts;
  return stat(path, &facts) == 0 && S_ISDIR(facts.st_mode);
}

bool paths_are_same(const char *a, const char *b) {
  struct stat facts[2];
  return stat(a, &facts[0]) == 0 && stat(b, &facts[1]) == 0 && facts[0].st_dev == facts[1].st_dev &&
         facts[0].st_ino == facts[1].st_ino;
}

halay_status file_open(const char *path, int *file, uint64_t *bytes) {
  struct stat facts;
  *file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (*file < 0) return CANNOT("open", path);
  if (fstat(*file, &facts) == 0 && S_ISREG(facts.st_mode)) {
    *bytes = (uint64_t)facts.st_size;
    return HALAY_OK;
  }
  close(*file);
  *file = -1;
  return FAIL(HALAY_ERROR_FILE, "%.2000s is not a regular file", path);
}

halay_status file_read_at(int file, const char *path, uint64_t at, void *to, size_t bytes) {
  for (size_t done = 0; done < bytes;) {
    ssize_t got = pread(file, (char *)to + done, bytes - done, (off_t)(at + done));
    if (got == 0) return FAIL(HALAY_ERROR_FILE, "%.2000s is cut off", path);
    if (got < 0 && errno != EINTR) return CANNOT("read", path);
    if (got > 0) done += (size_t)got;
  }
  return HALAY_OK;
}

static bool write_all(int file, const char *data, size_t bytes) {
  for (size_t done = 0; done < bytes;) {
    ssize_t put = write(file, data + done, bytes - done);
    if (put < 0 && errno != EINTR) return false;
    if (put > 0) done += (size_t)put;
  }
  return true;
}

static halay_status write_file(const char *path, int flags, const void *data, size_t bytes) {
  int file = open(path, O_WRONLY | O_CLOEXEC | flags, 0666);
  if (file < 0) return CANNOT("create", path);
  bool is_written = write_all(file, data, bytes) &&
                    (flags & O_CREAT ? fsync(file) : ftruncate(file, (off_t)bytes)) == 0;
  halay_status status = is_written ? HALAY_OK : CANNOT("write", path);
  return close(file) == 0 || status != HALAY_OK ? status : CANNOT("write", path);
}

halay_status file_write(const char *path, const void *data, size_t bytes) {
  return write_file(path, O_CREAT | O_EXCL, data, bytes);
}

halay_status file_overwrite(const char *path, const void *data, size_t bytes) {
  return write_file(path, 0, data, bytes);
}

halay_status folder_make(const char *path) {
  char parent[PATH_MAX];
  TRY(path_join(path, "", parent));
  for (char *end = strchr(parent + 1, '/'); end; end = strchr(end + 1, '/')) {
    *end = '\0';
    bool is_made = mkdir(parent, 0777) == 0;
    int reason = errno == EEXIST ? ENOTDIR : errno;
    if (!is_made && !path_is_folder(parent)) {
      errno = reason;
      return CANNOT("make the folder", parent);
    }
    *end = '/';
  }
  return HALAY_OK;
}

halay_status folder_sync(const char *path) {
  int folder = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (folder < 0) return CANNOT("open", path);
  /* Some network file systems cannot sync a folder, and do not need to. */
  halay_status status = fsync(folder) == 0 || errno == EINVAL ? HALAY_OK : CANNOT("sync", path);
  close(folder);
  return status;
}

void folder_remove(const char *path) {
  int handle = open(path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
  DIR *folder = handle < 0 ? NULL : fdopendir(handle);
  for (const struct dirent *entry = NULL; folder && (entry = readdir(folder));)
    unlinkat(handle, entry->d_name, 0);
  if (folder)
    closedir(folder);
  else if (handle >= 0)
    close(handle);
  remove(path);
}
