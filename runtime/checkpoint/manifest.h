/* The contents of manifest.json: everything in a checkpoint that is not a tensor. */
#pragma once

#include "runtime/checkpoint/checkpoints.h"

/* Describes the optimizer on rank 0, with an empty list of files. */
halay_status manifest_describe(const halay_checkpoints *from, json_t **manifest);
/* Fails if this model's manifest could grow too long to load. */
halay_status manifest_check_size(const halay_optimizer *optimizer);
/* A fragment is one rank's contribution to the manifest: its files and its per-rank state. */
halay_status manifest_begin_fragment(const halay_checkpoints *from, json_t **fragment);
halay_status manifest_merge_fragment(json_t *manifest, json_t *fragment);
/* Works in two passes, as tracked_state.restore does. The step counts are only checked here.
 * A framework's load, which is halay_checkpoints_load_attached, leaves the hyperparameters and the
 * loss scale alone, and lets the sets of tensors differ. */
halay_status manifest_restore(halay_checkpoints *to, json_t *manifest, bool is_for_framework,
                              bool applies);
