/* Checks what a resumed job must have in common with the job that saved, beyond the model. Most
 * checks run at the first step or save, because a program may finish its set-up after the load, and
 * a job that only loads needs none of them. */
#pragma once

#include "runtime/checkpoint/checkpoints.h"

/* Returns the program's and the optimizer's settings as strings by name, or NULL if memory runs
 * out. */
json_t *resume_describe_settings(const halay_checkpoints *self);
/* `saved` is a manifest's "loss_scale". Only the kind of scale is compared. */
bool resume_has_same_loss_scale(const halay_optimizer *optimizer, json_t *saved);

/* Fails if the job differs from the manifest that it loaded, in a way that it has not allowed. */
halay_status resume_check_setup(const halay_checkpoints *self);
/* Fails if other weights would replace those that the job has just resumed. NULL is ignored. */
halay_status resume_check_new_weights(const halay_checkpoints *self);
/* Fails if another optimizer has just resumed from a step other than `step`. */
halay_status resume_check_step(const halay_checkpoints *self, int64_t step);
