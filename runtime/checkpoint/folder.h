/* What a folder of checkpoints holds. A checkpoint is written as "incomplete-...", and one rename
 * makes it "checkpoint-NUMBER-step-STEP". The greatest number is the newest. Nothing with another
 * name is touched. */
#ifndef HALAY_RUNTIME_CHECKPOINT_FOLDER_H
#define HALAY_RUNTIME_CHECKPOINT_FOLDER_H

#include "core/files.h"

#define MANIFEST_FILE "manifest.json"
#define WEIGHTS_FILE "model.safetensors"
#define WEIGHTS_INDEX_FILE "model.safetensors.index.json"

halay_status draft_path(const char *folder, uint64_t token, char path[PATH_MAX]);

/* Empty if there is none. */
halay_status folder_find_newest(const char *folder, char name[NAME_MAX + 1]);
/* Fails, with a hint, if one checkpoint was meant but this is a folder of them. */
halay_status folder_refuse_as_checkpoint(const char *folder);
uint64_t checkpoint_number(const char *name);
/* Makes the draft the newest, on the disk. Then removes all but `keep`, sparing those numbered up
 * to `last_foreign`. */
halay_status folder_publish(const char *folder, const char *draft, int64_t step, int64_t keep,
                            uint64_t last_foreign);
/* What killed jobs have left. */
void folder_remove_other_drafts(const char *folder, const char *draft);

#endif
