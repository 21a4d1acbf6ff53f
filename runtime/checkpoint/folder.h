/* A folder of checkpoints. A checkpoint is written into a temporary folder, "incomplete-ID", and
 * one rename makes that "checkpoint-NUMBER-step-STEP". The greatest number is the newest. A damaged
 * checkpoint gets the prefix "damaged-". Entries with other names are never touched.
 *
 * A folder belongs to one training run: the job that found it empty, and each later job that loaded
 * from it. One job at a time may save there, and that job removes only its own run's checkpoints.
 * Only rank 0 locks and lists the folder, since an NFS client can see an old state of it. */
#pragma once

#include "core/os/files.h"
#include "runtime/checkpoint/checkpoints.h"

#define WEIGHTS_FILE "model.safetensors"
#define WEIGHTS_INDEX_FILE "model.safetensors.index.json"

halay_status temp_folder_path(const char *folder, uint64_t unique_id, char path[PATH_MAX]);
halay_status checkpoint_path(const char *folder, uint64_t number, int64_t step,
                             char path[PATH_MAX]);
uint64_t checkpoint_number(const char *name);
/* This also reads a snapshot's name. */
int64_t checkpoint_step(const char *name);

/* Finds the newest checkpoint whose number is below `limit`. The name is empty if there is none. */
halay_status folder_find_newest(const char *folder, uint64_t limit, char name[NAME_MAX + 1]);
/* Fails, with a hint, if the caller meant one checkpoint but gave a folder of them. */
halay_status folder_refuse_as_checkpoint(const char *folder);
/* Renames the checkpoints numbered from `first` to `last`, if the folder is writable. */
void folder_mark_damaged(const char *folder, uint64_t first, uint64_t last);
/* Removes the temporary folders that killed jobs have left, which is all but `temp_folder`. */
void folder_remove_stale_temp_folders(const char *folder, const char *temp_folder);

/* Decides which run the job belongs to, after it has loaded `checkpoint`, or for NULL the folder's
 * newest intact one. `newest` names the folder's newest checkpoint as the load began. */
void folder_continue_run(halay_checkpoints *self, const char *checkpoint, const char *newest);
/* Collective. Makes this job the one that saves in the folder, or fails and changes nothing. */
halay_status folder_claim(halay_checkpoints *self);
/* Whether this rank holds the lock, and no other job has replaced the lock file. */
bool folder_is_locked_by(const halay_checkpoints *self);
/* For rank 0. Tests the folder's lock without keeping it. */
bool folder_is_claimed_by_another(const halay_checkpoints *self);
/* For rank 0. Renames a temporary folder that has all its files to be the newest checkpoint, and
 * removes the run's oldest. */
halay_status folder_add_checkpoint(halay_checkpoints *self, const char *temp_folder, int64_t step);
