#include "launch/common/session_dir.h"

#include "cli/errors.h"
#include "launch/common/strings.h"

#include <errno.h>
#include <ftw.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static bool is_own_dir(const char *path) {
  struct stat info;
  return lstat(path, &info) == 0 && S_ISDIR(info.st_mode) && info.st_uid == geteuid();
}

bool session_dir_create(const char *session_name) {
  char *path = format_string(SHM_DIR "%s", session_name);
  bool is_made = mkdir(path, 0700) == 0 || (errno == EEXIST && is_own_dir(path)) ||
                 fail("cannot make a folder in " SHM_DIR ": %s", strerror(errno));
  free(path);
  return is_made;
}

static int remove_entry(const char *path, const struct stat *info, int kind, struct FTW *walk) {
  (void)info, (void)kind, (void)walk;
  remove(path);
  return 0;
}

void session_dir_remove(const char *session_name) {
  char *path = format_string(SHM_DIR "%s", session_name);
  if (*session_name && is_own_dir(path))
    nftw(path, remove_entry, 16, FTW_DEPTH | FTW_PHYS | FTW_MOUNT);
  free(path);
}
