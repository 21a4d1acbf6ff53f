/* What a resumed job must have in common with the job that saved, beyond the model. Most of it is
 * compared at the first step or save, since a program may finish its set-up after the load, and a
 * job that only loads needs none of it. */
#ifndef HALAY_RUNTIME_CHECKPOINT_CHANGES_H
#define HALAY_RUNTIME_CHECKPOINT_CHANGES_H

#include "runtime/checkpoint/checkpoints.h"

/* The program's settings and the optimizer's, as texts by name. NULL if memory is short. */
json_t *changes_describe_settings(const halay_checkpoints *self);
/* Whether the optimizer's loss scale is of the kind that a manifest's "loss_scale" has. */
bool changes_same_loss_scale(const halay_optimizer *optimizer, json_t *saved);

bool changes_allows(const halay_checkpoints *self, const char *name);
/* Fails if the job differs from the manifest that it loaded, in a way that it has not allowed. */
halay_status changes_check(const halay_checkpoints *self);
/* Fails if other weights would replace those that the job has just resumed. NULL is ignored. */
halay_status changes_check_new_weights(const halay_checkpoints *self);
/* Fails if another optimizer has just resumed, from another step than `step`. */
halay_status changes_check_steps(const halay_checkpoints *self, int64_t step);

#endif
