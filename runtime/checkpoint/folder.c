#include "runtime/checkpoint/folder.h"

#include <dirent.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#define CHECKPOINT_PREFIX "checkpoint-"

halay_status draft_path(const char *folder, uint64_t token, char path[PATH_MAX]) {
  char name[32];
  snprintf(name, sizeof name, "incomplete-%016" PRIx64, token);
  return path_join(folder, name, path);
}

static int is_draft(const struct dirent *entry) {
  return strlen(entry->d_name) == strlen("incomplete-") + 16 &&
         fnmatch("incomplete-+([0-9a-f])", entry->d_name, FNM_EXTMATCH) == 0;
}

static int is_checkpoint(const struct dirent *entry) {
  return fnmatch(CHECKPOINT_PREFIX "+([0-9])-step-+([0-9])", entry->d_name, FNM_EXTMATCH) == 0;
}

uint64_t checkpoint_number(const char *name) {
  return strtoull(name + strlen(CHECKPOINT_PREFIX), NULL, 10);
}

static unsigned long long number_of(const struct dirent *entry) {
  return checkpoint_number(entry->d_name);
}

static int newest_first(const struct dirent **a, const struct dirent **b) {
  return (number_of(*a) < number_of(*b)) - (number_of(*a) > number_of(*b));
}

typedef struct listing {
  struct dirent **entries;
  int count;
} listing;

static halay_status list_checkpoints(const char *folder, listing *found) {
  found->count = scandir(folder, &found->entries, is_checkpoint, newest_first);
  return found->count < 0 ? CANNOT("list", folder) : HALAY_OK;
}

static void free_listing(listing *self) {
  for (int i = 0; i < self->count; i++) free(self->entries[i]);
  free(self->entries);
}

halay_status folder_find_newest(const char *folder, char name[NAME_MAX + 1]) {
  listing found = {0};
  TRY(list_checkpoints(folder, &found));
  snprintf(name, NAME_MAX + 1, "%s", found.count > 0 ? found.entries[0]->d_name : "");
  free_listing(&found);
  return HALAY_OK;
}

halay_status folder_refuse_as_checkpoint(const char *folder) {
  char name[NAME_MAX + 1];
  if (folder_find_newest(folder, name) != HALAY_OK || !name[0]) return HALAY_OK;
  return FAIL(HALAY_ERROR_FILE, "%.2000s is a folder of checkpoints; give one of them, such as %s",
              folder, name);
}

static halay_status publish(const char *folder, const char *draft, int64_t step, int64_t keep,
                            uint64_t last_foreign, const listing *older) {
  char name[80];
  char path[PATH_MAX];
  snprintf(name, sizeof name, CHECKPOINT_PREFIX "%06llu-step-%" PRId64,
           older->count > 0 ? number_of(older->entries[0]) + 1 : 1, step);
  TRY(path_join(folder, name, path));
  TRY(folder_sync(draft));
  if (rename(draft, path) != 0) return CANNOT("make", path);
  TRY(folder_sync(folder));
  /* Each becomes a draft first, so that no half of one is ever on show. */
  for (int i = older->count - 1; i >= keep - 1; i--)
    if (number_of(older->entries[i]) > last_foreign &&
        path_join(folder, older->entries[i]->d_name, path) == HALAY_OK && rename(path, draft) == 0)
      folder_remove(draft);
  return HALAY_OK;
}

halay_status folder_publish(const char *folder, const char *draft, int64_t step, int64_t keep,
                            uint64_t last_foreign) {
  listing older = {0};
  TRY(list_checkpoints(folder, &older));
  halay_status status = publish(folder, draft, step, keep, last_foreign, &older);
  free_listing(&older);
  return status;
}

void folder_remove_other_drafts(const char *folder, const char *draft) {
  listing found = {0};
  found.count = scandir(folder, &found.entries, is_draft, NULL);
  for (int i = 0; i < found.count; i++) {
    char path[PATH_MAX];
    if (path_join(folder, found.entries[i]->d_name, path) == HALAY_OK && strcmp(path, draft) != 0)
      folder_remove(path);
  }
  free_listing(&found);
}
