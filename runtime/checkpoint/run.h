/* A folder belongs to one run: a job that began in it when it was empty, and each later job that
 * loaded from it. One job at a time may save there, and it removes only its own run's checkpoints.
 * Only rank 0 locks and lists the folder, since an NFS client can see an old state of it. */
#ifndef HALAY_RUNTIME_CHECKPOINT_RUN_H
#define HALAY_RUNTIME_CHECKPOINT_RUN_H

#include "runtime/checkpoint/checkpoints.h"

/* After a load of the path `checkpoint`, or for NULL of the folder's newest whole one. `newest` is
 * the name of the folder's newest checkpoint as the load began. */
void folder_continue_run(halay_checkpoints *self, const char *checkpoint, json_t *manifest,
                         const char *newest);
/* Collective. Makes this job the one that saves in the folder, or fails and changes nothing. */
halay_status folder_claim(halay_checkpoints *self);
/* On rank 0. Tests the folder's lock without keeping it. */
bool folder_is_claimed_by_another(const halay_checkpoints *self);
void checkpoints_unlock(halay_checkpoints *self);

/* On rank 0. Adds the manifest to a draft that has all its other files, makes that the newest
 * checkpoint, and removes the run's oldest. */
halay_status folder_add_checkpoint(halay_checkpoints *self, const char *temp_folder,
                                   json_t *manifest, int64_t step);

#endif
