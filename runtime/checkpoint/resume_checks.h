/* What a resumed job must have in common with the job that saved, beyond the model. Most of it is
 * compared at the first step or save, since a program may finish its set-up after the load, and a
 * job that only loads needs none of it. */
#ifndef HALAY_RUNTIME_CHECKPOINT_RESUME_CHECKS_H
#define HALAY_RUNTIME_CHECKPOINT_RESUME_CHECKS_H

#include "runtime/checkpoint/checkpoints.h"

/* The program's settings and the optimizer's, as texts by name. NULL if memory is short. */
json_t *resume_describe_settings(const halay_checkpoints *self);
/* Whether the optimizer's loss scale is of the kind that a manifest's "loss_scale" has. */
bool resume_has_same_loss_scale(const halay_optimizer *optimizer, json_t *saved);

/* Fails if the job differs from the manifest that it loaded, in a way that it has not allowed. */
halay_status resume_check_setup(const halay_checkpoints *self);
/* Fails if other weights would replace those that the job has just resumed. NULL is ignored. */
halay_status resume_check_new_weights(const halay_checkpoints *self);
/* Fails if another optimizer has just resumed, from another step than `step`. */
halay_status resume_check_step(const halay_checkpoints *self, int64_t step);

#endif
