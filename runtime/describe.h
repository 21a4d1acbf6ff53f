/* Describes an optimizer in text for a call check, which reports the first detail in which the
 * ranks differ. Each `argument` is a halay_optimizer. */
#pragma once

#include "collectives/comm/mismatch_details.h"
#include "runtime/optimizer.h"

/* The algorithm, the options and the tensors. */
void describe_model(const void *argument, mismatch_details *out);

/* Every group's values, and which apply to each parameter. */
void describe_hyperparameters(const void *argument, mismatch_details *out);
/* A digest of what describe_hyperparameters says, quick enough for every step. It is never 0. */
uint64_t hyperparameters_digest(halay_optimizer *optimizer);
/* A digest of both descriptions. It leaves out the tensors that earlier commits have compared. */
halay_status commit_digest(const halay_optimizer *optimizer, uint64_t *digest);
