#include "launch/scratch.h"

#include "cli/outcome.h"
#include "launch/words.h"

#include <errno.h>
#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static bool is_own_folder(const char *path) {
  struct stat facts;
  return lstat(path, &facts) == 0 && S_ISDIR(facts.st_mode) && facts.st_uid == geteuid();
}

bool scratch_make(const char *job_name) {
  char *path = text_of(SCRATCH_HOME "%s", job_name);
  bool is_made = mkdir(path, 0700) == 0 || (errno == EEXIST && is_own_folder(path)) ||
                 refuse("cannot make a folder in " SCRATCH_HOME ": %s", strerror(errno));
  free(path);
  return is_made;
}

static int remove_entry(const char *path, const struct stat *facts, int kind, struct FTW *place) {
  (void)facts, (void)kind, (void)place;
  remove(path);
  return 0;
}

void scratch_remove(const char *job_name) {
  char *path = text_of(SCRATCH_HOME "%s", job_name);
  if (*job_name && is_own_folder(path))
    nftw(path, remove_entry, 16, FTW_DEPTH | FTW_PHYS | FTW_MOUNT);
  free(path);
}
