#include "runtime/checkpoint/folder.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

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

static uint64_t number_of(const struct dirent *entry) { return checkpoint_number(entry->d_name); }

static int newest_first(const struct dirent **a, const struct dirent **b) {
  return (number_of(*a) < number_of(*b)) - (number_of(*a) > number_of(*b));
}

static halay_status list_matching(const char *folder, int (*is_wanted)(const struct dirent *entry),
                                  folder_listing *found) {
  found->count = scandir(folder, &found->entries, is_wanted, newest_first);
  return found->count < 0 ? CANNOT("list", folder) : HALAY_OK;
}

halay_status folder_list(const char *folder, folder_listing *found) {
  return list_matching(folder, is_checkpoint, found);
}

void folder_listing_free(folder_listing *self) {
  for (int i = 0; i < self->count; i++) free(self->entries[i]);
  free(self->entries);
}

halay_status folder_find_newest(const char *folder, uint64_t limit, char name[NAME_MAX + 1]) {
  folder_listing found = {0};
  TRY(folder_list(folder, &found));
  int i = 0;
  while (i < found.count && number_of(found.entries[i]) >= limit) i++;
  snprintf(name, NAME_MAX + 1, "%s", i < found.count ? found.entries[i]->d_name : "");
  folder_listing_free(&found);
  return HALAY_OK;
}

halay_status folder_refuse_as_checkpoint(const char *folder) {
  char name[NAME_MAX + 1];
  if (folder_find_newest(folder, UINT64_MAX, name) != HALAY_OK || !name[0]) return HALAY_OK;
  return FAIL(HALAY_ERROR_FILE, "%.2000s is a folder of checkpoints; give one of them, such as %s",
              folder, name);
}

/* A damaged checkpoint keeps its number, so that no name is ever used twice. */
halay_status rename_to_newest(const char *folder, const char *temp_folder, int64_t step,
                              uint64_t *number) {
  folder_listing older = {0};
  TRY(list_matching(folder, has_number, &older));
  if (older.count > 0 && number_of(older.entries[0]) >= *number)
    *number = number_of(older.entries[0]) + 1;
  folder_listing_free(&older);
  char name[80];
  char path[PATH_MAX];
  snprintf(name, sizeof name, CHECKPOINT_PREFIX "%06" PRIu64 "-step-%" PRId64, *number, step);
  TRY(path_join(folder, name, path));
  TRY(folder_sync(temp_folder));
  return rename(temp_folder, path) == 0 ? HALAY_OK : CANNOT("make", path);
}

void folder_mark_damaged(const char *folder, uint64_t first, uint64_t last) {
  folder_listing found = {0};
  folder_list(folder, &found);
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
