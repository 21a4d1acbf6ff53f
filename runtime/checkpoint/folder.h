/* What a folder of checkpoints holds. A checkpoint is written as a draft, "incomplete-...", and one
 * rename makes it "checkpoint-NUMBER-step-STEP". The greatest number is the newest. One that is
 * damaged gets "damaged-" in front. Nothing with another name is touched. */
#ifndef HALAY_RUNTIME_CHECKPOINT_FOLDER_H
#define HALAY_RUNTIME_CHECKPOINT_FOLDER_H

#include "core/os/files.h"

#include <dirent.h>

#define MANIFEST_FILE "manifest.json"
#define WEIGHTS_FILE "model.safetensors"
#define WEIGHTS_INDEX_FILE "model.safetensors.index.json"

halay_status temp_folder_path(const char *folder, uint64_t unique_id, char path[PATH_MAX]);
uint64_t checkpoint_number(const char *name);

typedef struct folder_listing {
  struct dirent **entries;
  int count;
} folder_listing;

/* The checkpoints, newest first. The listing starts as zeros, and is freed on failure too. */
halay_status folder_list(const char *folder, folder_listing *found);
void folder_listing_free(folder_listing *self);

/* The newest whose number is below `limit`. The name is empty if there is none. */
halay_status folder_find_newest(const char *folder, uint64_t limit, char name[NAME_MAX + 1]);
/* Fails, with a hint, if one checkpoint was meant but this is a folder of them. */
halay_status folder_refuse_as_checkpoint(const char *folder);

/* Renames the draft, so that it is the newest checkpoint, and gives it `number` or the first
 * after that which is greater than all in the folder. */
halay_status rename_to_newest(const char *folder, const char *temp_folder, int64_t step,
                              uint64_t *number);
/* Marks as damaged the checkpoints numbered from `first` to `last`, if the folder can be written.
 */
void folder_mark_damaged(const char *folder, uint64_t first, uint64_t last);
/* Removes the drafts that killed jobs have left. */
void folder_remove_stale_temp_folders(const char *folder, const char *temp_folder);

#endif
