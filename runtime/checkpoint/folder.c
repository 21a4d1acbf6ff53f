#include "runtime/checkpoint/folder.h"

#include "core/util.h"
#include "runtime/checkpoint/manifest_file.h"
#include "runtime/checkpoint/snapshots/store_client.h"

#include <dirent.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#define CHECKPOINT_PREFIX "checkpoint-"
#define DAMAGED_PREFIX "damaged-"

halay_status temp_folder_path(const char *folder, uint64_t unique_id, char path[PATH_MAX]) {
  char name[32];
  snprintf(name, sizeof name, "incomplete-%016" PRIx64, unique_id);
  return path_join(folder, name, path);
}

static int is_temp_folder(const struct dirent *entry) {
  return strlen(entry->d_name) == strlen("incomplete-") + 16 &&
         fnmatch("incomplete-+([0-9a-f])", entry->d_name, FNM_EXTMATCH) == 0;
}

#define CHECKPOINT_PATTERN CHECKPOINT_PREFIX "+([0-9])-step-+([0-9])"

static int is_checkpoint(const struct dirent *entry) {
  return fnmatch(CHECKPOINT_PATTERN, entry->d_name, FNM_EXTMATCH) == 0;
}

static int has_number(const struct dirent *entry) {
  return fnmatch("?(" DAMAGED_PREFIX ")" CHECKPOINT_PATTERN, entry->d_name, FNM_EXTMATCH) == 0;
}

uint64_t checkpoint_number(const char *name) {
  return strtoull(name + strcspn(name, "0123456789"), NULL, 10);
}

int64_t checkpoint_step(const char *name) {
  const char *dash = strrchr(name, '-');
  return dash ? strtoll(dash + 1, NULL, 10) : 0;
}

halay_status checkpoint_path(const char *folder, uint64_t number, int64_t step,
                             char path[PATH_MAX]) {
  char name[80];
  snprintf(name, sizeof name, CHECKPOINT_PREFIX "%06" PRIu64 "-step-%" PRId64,
           number > 0 ? number : 1, step);
  return path_join(folder, name, path);
}

static uint64_t number_of(const struct dirent *entry) { return checkpoint_number(entry->d_name); }

/* A snapshot that halayrun has saved may share its number with a checkpoint. */
static int newest_first(const struct dirent **a, const struct dirent **b) {
  if (number_of(*a) == number_of(*b)) return strverscmp((*b)->d_name, (*a)->d_name);
  return (number_of(*a) < number_of(*b)) - (number_of(*a) > number_of(*b));
}

typedef struct folder_listing {
  struct dirent **entries;
  int count;
} folder_listing;

/* Lists the newest first. `found` starts as zeros, and the caller frees it on failure too. */
static halay_status list_matching(const char *folder, int (*is_wanted)(const struct dirent *entry),
                                  folder_listing *found) {
  found->count = scandir(folder, &found->entries, is_wanted, newest_first);
  return found->count < 0 ? CANNOT("list", folder) : HALAY_OK;
}

static void folder_listing_free(folder_listing *self) {
  for (int i = 0; i < self->count; i++) free(self->entries[i]);
  free(self->entries);
}

halay_status folder_find_newest(const char *folder, uint64_t limit, char name[NAME_MAX + 1]) {
  folder_listing found = {0};
  TRY(list_matching(folder, is_checkpoint, &found));
  int i = 0;
  while (i < found.count && number_of(found.entries[i]) >= limit) i++;
  snprintf(name, NAME_MAX + 1, "%s", i < found.count ? found.entries[i]->d_name : "");
  folder_listing_free(&found);
  return HALAY_OK;
}

halay_status folder_refuse_as_checkpoint(const char *folder) {
  char name[NAME_MAX + 1];
  if (folder_find_newest(folder, UINT64_MAX, name) != HALAY_OK || !name[0]) return HALAY_OK;
  return FAIL(HALAY_ERROR_FILE,
              "%.2000s is a folder of checkpoints; give one of them, such as %s in it", folder,
              name);
}

void folder_mark_damaged(const char *folder, uint64_t first, uint64_t last) {
  folder_listing found = {0};
  list_matching(folder, is_checkpoint, &found);
  for (int i = 0; i < found.count; i++) {
    char name[sizeof DAMAGED_PREFIX + NAME_MAX];
    char from[PATH_MAX];
    char to[PATH_MAX];
    snprintf(name, sizeof name, DAMAGED_PREFIX "%s", found.entries[i]->d_name);
    if (number_of(found.entries[i]) >= first && number_of(found.entries[i]) <= last &&
        path_join(folder, found.entries[i]->d_name, from) == HALAY_OK &&
        path_join(folder, name, to) == HALAY_OK)
      rename(from, to);
  }
  folder_listing_free(&found);
}

void folder_remove_stale_temp_folders(const char *folder, const char *temp_folder) {
  folder_listing found = {0};
  list_matching(folder, is_temp_folder, &found);
  for (int i = 0; i < found.count; i++) {
    char path[PATH_MAX];
    if (path_join(folder, found.entries[i]->d_name, path) == HALAY_OK &&
        strcmp(path, temp_folder) != 0)
      folder_remove(path);
  }
  folder_listing_free(&found);
}

/* ---- The run that owns the folder. */

/* NFS and Lustre share the lock of a regular file between hosts, but not the lock of a folder. */
#define LOCK_FILE ".lock"

/* A job that has just been killed may hold its lock for a moment more. */
enum { LOCK_TRIES = 20 };
static const double seconds_between_tries = 0.1;

/* Returns 0 if the manifest names no run. */
static uint64_t run_of(json_t *manifest) {
  return (uint64_t)json_integer_value(json_object_get(manifest, "run"));
}

/* An id fits the 53 bits that every JSON reader keeps, and is never 0. */
static uint64_t new_id(halay_checkpoints *self) {
  return self->next_unique_id++ % ((uint64_t)1 << 52) + 1;
}

void folder_continue_run(halay_checkpoints *self, const char *checkpoint, const char *newest) {
  char path[PATH_MAX];
  self->run.id = new_id(self);
  if (self->optimizer->context->topology->rank != 0) return;
  /* Going back to an older checkpoint starts a new run, so that the newer ones are never pruned. */
  bool is_newest = !checkpoint || (path_join(self->folder, newest, path) == HALAY_OK &&
                                   paths_are_same(path, checkpoint));
  if (is_newest && run_of(self->loaded) != 0) self->run.id = run_of(self->loaded);
  /* Loading a checkpoint from another folder does not let the job save after those in this one. */
  bool is_from_folder = is_newest || (path_join(checkpoint, "..", path) == HALAY_OK &&
                                      paths_are_same(path, self->folder));
  if (is_from_folder)
    self->run.next_number = checkpoint_number(newest) + 1;
  else if (!self->run.is_claimed)
    self->run.next_number = 0;
}

/* ---- Claiming. */

static halay_status check_no_foreign_checkpoint(const halay_checkpoints *self) {
  char newest[NAME_MAX + 1];
  TRY(folder_find_newest(self->folder, UINT64_MAX, newest));
  if (!newest[0] || checkpoint_number(newest) < self->run.next_number) return HALAY_OK;
  if (self->run.is_claimed || self->run.next_number > 0)
    return FAIL(
        HALAY_ERROR_FILE,
        "another job has saved %s in %.2000s, which is newer than what this job loaded or saved",
        newest, self->folder);
  return FAIL(HALAY_ERROR_FILE,
              "%.2000s has another run's checkpoints, up to %s; load from that folder to go on "
              "with that run, or give this run a folder of its own",
              self->folder, newest);
}

bool folder_is_locked_by(const halay_checkpoints *self) {
  char path[PATH_MAX];
  struct stat own;
  struct stat current;
  return fstat(self->run.lock, &own) == 0 && path_join(self->folder, LOCK_FILE, path) == HALAY_OK &&
         (stat(path, &current) != 0 || current.st_ino == own.st_ino);
}

/* The lock file names its job by the job's snapshot store. After a restart, a rank on a host that
 * was stopped or cut off may still hold the lock. That rank cannot add a checkpoint once its lock
 * file is replaced and its temporary folder is gone. */
static void take_lock_from_earlier_attempt(const halay_checkpoints *self, const char *path) {
  char holder[PATH_MAX] = "";
  int file = store_client_path() ? open(path, O_RDONLY | O_CLOEXEC) : -1;
  if (file < 0) return;
  if (read(file, holder, sizeof holder - 1) > 0 && strcmp(holder, store_client_path()) == 0 &&
      flock(file, LOCK_SH | LOCK_NB) != 0 && errno == EWOULDBLOCK && unlink(path) == 0)
    folder_remove_stale_temp_folders(self->folder, "");
  close(file);
}

static halay_status name_holder(const halay_checkpoints *self, const char *path) {
  bool is_written =
      ftruncate(self->run.lock, 0) == 0 &&
      (!store_client_path() ||
       (dprintf(self->run.lock, "%s", store_client_path()) > 0 && fsync(self->run.lock) == 0));
  return is_written ? HALAY_OK : CANNOT("write", path);
}

/* Where the file system has no locks, the job goes on without one. Of two such jobs, the second to
 * add a checkpoint is then refused. */
static halay_status lock_folder(halay_checkpoints *self) {
  char path[PATH_MAX];
  TRY(path_join(self->folder, LOCK_FILE, path));
  take_lock_from_earlier_attempt(self, path);
  self->run.lock = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
  if (self->run.lock < 0)
    return FAIL(HALAY_ERROR_FILE,
                "this job could not save, since it cannot write %.2000s: %s; give it another "
                "folder, or set loads_only",
                path, strerror(errno));
  for (int tries = 0; tries < LOCK_TRIES; tries++) {
    if (flock(self->run.lock, LOCK_EX | LOCK_NB) == 0) return name_holder(self, path);
    if (errno != EWOULDBLOCK) {
      checkpoints_unlock(self);
      return HALAY_OK;
    }
    nap(seconds_between_tries);
  }
  return FAIL(HALAY_ERROR_FILE,
              "another job is saving to %.2000s; give this job a folder of its own, or remove "
              "the file " LOCK_FILE " there if that job's host has died",
              self->folder);
}

static halay_status claim_on_root(halay_checkpoints *self, const char *probe) {
  char parent[PATH_MAX];
  TRY(lock_folder(self));
  TRY(check_no_foreign_checkpoint(self));
  /* The folder itself may be new, so its parent is synced. */
  if (path_join(self->folder, "..", parent) == HALAY_OK) folder_sync(parent);
  return folder_make(probe);
}

static halay_status try_on_other_rank(const halay_checkpoints *self, const char *probe) {
  /* An NFS client may remember the folder as missing, but asks the server when told to make it. */
  folder_make(self->folder);
  if (access(probe, W_OK) == 0) return HALAY_OK;
  if (errno != ENOENT) return CANNOT("write in", self->folder);
  return FAIL(HALAY_ERROR_FILE,
              "%.2000s is not the folder that rank 0 sees; checkpoints need a file system that all "
              "ranks share",
              self->folder);
}

/* Rank 0 makes an empty temporary folder and the other ranks look for it, so a file system that is
 * not shared is found before training. */
halay_status folder_claim(halay_checkpoints *self) {
  communicator *comm = self->optimizer->context->comm;
  bool is_root = comm_topology_of(comm)->rank == 0;
  char probe[PATH_MAX];
  uint64_t id = new_id(self);
  halay_status status = temp_folder_path(self->folder, self->next_unique_id++, probe);
  if (status == HALAY_OK && is_root) status = claim_on_root(self, probe);
  status = share_status(comm, status);
  if (status == HALAY_OK) {
    status = share_status(comm, is_root ? HALAY_OK : try_on_other_rank(self, probe));
    if (is_root) folder_remove(probe);
  }
  if (self->run.id == 0) self->run.id = id;
  self->run.is_claimed = status == HALAY_OK;
  if (status != HALAY_OK) checkpoints_unlock(self);
  return status;
}

bool folder_is_claimed_by_another(const halay_checkpoints *self) {
  char path[PATH_MAX];
  if (self->run.is_claimed || path_join(self->folder, LOCK_FILE, path) != HALAY_OK) return false;
  int file = open(path, O_RDONLY | O_CLOEXEC);
  if (file < 0) return false;
  bool is_locked = flock(file, LOCK_SH | LOCK_NB) != 0 && errno == EWOULDBLOCK;
  close(file);
  return is_locked;
}

/* ---- Adding a checkpoint. */

/* Gives the checkpoint `number`, or a greater one if the folder has that many. Damaged checkpoints
 * count too, so no name is ever used twice. */
static halay_status rename_to_newest(const char *folder, const char *temp_folder, int64_t step,
                                     uint64_t *number) {
  folder_listing older = {0};
  TRY(list_matching(folder, has_number, &older));
  if (older.count > 0 && number_of(older.entries[0]) >= *number)
    *number = number_of(older.entries[0]) + 1;
  folder_listing_free(&older);
  char path[PATH_MAX];
  TRY(checkpoint_path(folder, *number, step, path));
  TRY(folder_sync(temp_folder));
  return rename(temp_folder, path) == 0 ? HALAY_OK : CANNOT("make", path);
}

static bool is_of_run(const char *checkpoint, uint64_t id) {
  json_auto_t *manifest = NULL;
  return manifest_read(checkpoint, &manifest) == HALAY_OK && run_of(manifest) == id;
}

/* A checkpoint is renamed to `temp_folder` before its removal, so no job finds half of it. */
static void remove_oldest(const halay_checkpoints *self, const char *temp_folder) {
  folder_listing all = {0};
  list_matching(self->folder, is_checkpoint, &all);
  int64_t own = 0;
  for (int i = 0; i < all.count && all.count > self->options.keep; i++) {
    char path[PATH_MAX];
    if (path_join(self->folder, all.entries[i]->d_name, path) == HALAY_OK &&
        is_of_run(path, self->run.id) && ++own > self->options.keep &&
        rename(path, temp_folder) == 0)
      folder_remove(temp_folder);
  }
  folder_listing_free(&all);
}

halay_status folder_add_checkpoint(halay_checkpoints *self, const char *temp_folder, int64_t step) {
  uint64_t number = self->run.next_number > 0 ? self->run.next_number : 1;
  if (self->run.lock >= 0 && !folder_is_locked_by(self))
    return FAIL(HALAY_ERROR_FILE, "another job, or a restart of this one, now saves to %.2000s",
                self->folder);
  TRY(check_no_foreign_checkpoint(self));
  TRY(rename_to_newest(self->folder, temp_folder, step, &number));
  self->run.next_number = number + 1;
  TRY(folder_sync(self->folder));
  remove_oldest(self, temp_folder);
  return HALAY_OK;
}
