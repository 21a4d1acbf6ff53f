/* Parameter groups and their hyperparameters. */
#pragma once

#include "runtime/optimizer.h"

#include <math.h>

halay_status groups_init(halay_optimizer *optimizer, const preset *defaults);
/* Takes a halay_group. */
void group_free(void *item);
/* Fails if some group's hyperparameters do not fit each other. */
halay_status groups_check(const halay_optimizer *optimizer);

static inline void group_restore(halay_group *group, group_values saved) { group->values = saved; }
static inline void group_mark_lr_used(halay_group *group) { group->unused_lr = NAN; }
/* Collective. A rank keeps its own values unless `replaces_own`. */
halay_status groups_broadcast(halay_optimizer *optimizer, int root, bool replaces_own);

/* Sets the scheduled rates for the next step. */
halay_status groups_follow_schedules(halay_optimizer *optimizer);
/* A momentum correction applies to one step. If that step is taken back, it applies to the next. */
void groups_use_corrections(halay_optimizer *optimizer, int64_t step);
void groups_restore_corrections(halay_optimizer *optimizer, int64_t step);

/* A nonzero digest of the groups, no_decay and no_adapt of the tensors from params[first] on. */
uint64_t assignment_digest_from(const halay_optimizer *optimizer, size_t first);
/* The digest of all tensors, which is cached until one of them changes. */
uint64_t assignment_digest(halay_optimizer *optimizer);
