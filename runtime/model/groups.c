#include "runtime/model/groups.h"

#include "core/containers/hash.h"
#include "runtime/model/params.h"
#include "runtime/optimizers/schedules/schedule.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static halay_status note_algorithm(list *algorithms, const algorithm_descriptor *algorithm) {
  for (size_t i = 0; i < algorithms->count; i++)
    if (algorithms->items[i] == algorithm) return HALAY_OK;
  return list_append(algorithms, (void *)algorithm);
}

/* Every group after the first starts with group 0's limits on the norm, and with its schedule. */
static halay_status append_group(halay_optimizer *optimizer, const algorithm_descriptor *algorithm,
                                 const double *hypers, halay_group **result) {
  list *groups = &optimizer->model.groups;
  TRY(list_reserve(groups));
  TRY(list_reserve(&optimizer->model.algorithms));
  halay_group *group = *result = malloc(sizeof *group);
  if (!group) return OUT_OF_MEMORY("a group");
  *group = (halay_group){optimizer, groups->count, algorithm,
                         .values.lr_before_change = NO_CORRECTION, .unused_lr = NAN};
  memcpy(group->values.hypers, hypers, sizeof group->values.hypers);
  if (groups->count > 0) {
    const halay_group *first = group_at(optimizer, 0);
    group->values.hypers[HYPER_MAX_GRAD_NORM] = first->values.hypers[HYPER_MAX_GRAD_NORM];
    group->values.hypers[HYPER_SKIP_GRAD_NORM] = first->values.hypers[HYPER_SKIP_GRAD_NORM];
    group->schedule = schedule_share(first->schedule);
  }
  TRY(list_append(groups, group));
  return note_algorithm(&optimizer->model.algorithms, algorithm);
}

halay_status groups_init(halay_optimizer *optimizer, const preset *defaults) {
  halay_group *first = NULL;
  return append_group(optimizer, defaults->algorithm, defaults->hypers, &first);
}

void group_free(void *item) {
  halay_schedule_destroy(((halay_group *)item)->schedule);
  free(item);
}

halay_status groups_check(const halay_optimizer *optimizer) {
  for (size_t i = 0; i < optimizer->model.groups.count; i++) {
    const halay_group *group = group_at(optimizer, i);
    TRY(hyper_check_together(group->algorithm, group->values.hypers, i));
  }
  return HALAY_OK;
}

halay_status halay_optimizer_add_group(halay_optimizer *optimizer, halay_group **group) {
  REQUIRE(group);
  *group = NULL;
  REQUIRE(optimizer);
  const halay_group *first = group_at(optimizer, 0);
  TRY(append_group(optimizer, first->algorithm, first->values.hypers, group));
  (*group)->has_inherited_lr = true;
  return HALAY_OK;
}

halay_status halay_optimizer_add_preset_group(halay_optimizer *optimizer, const char *name,
                                              halay_group **group) {
  REQUIRE(group);
  *group = NULL;
  REQUIRE(optimizer);
  REQUIRE(name);
  const preset *defaults = NULL;
  TRY(preset_find(name, &defaults));
  return append_group(optimizer, defaults->algorithm, defaults->hypers, group);
}

size_t halay_optimizer_group_count(const halay_optimizer *optimizer) {
  REQUIRE_OR(optimizer, 0);
  return optimizer->model.groups.count;
}

halay_group *halay_optimizer_group(const halay_optimizer *optimizer, size_t index) {
  REQUIRE_OR(optimizer, NULL);
  if (index < optimizer->model.groups.count) return group_at(optimizer, index);
  halay_fail(HALAY_ERROR_ARGUMENT, "there is no group %zu; the last is %zu", index,
             optimizer->model.groups.count - 1);
  return NULL;
}

static halay_status find_and_check(const algorithm_descriptor *algorithm, const char *name,
                                   double value, size_t *which) {
  TRY(hyper_find(algorithm, name, which));
  return hyper_check_value(algorithm, *which, value);
}

static halay_status check_unscheduled(const halay_group *group, size_t which) {
  if (which != HYPER_LR || !group->schedule) return HALAY_OK;
  return FAIL(HALAY_ERROR_ORDER,
              "group %zu has a schedule, which would overwrite this lr; first remove it, with "
              "halay_group_set_schedule(group, NULL)",
              group->index);
}

/* Ranks compare values by their bits, so -0 becomes 0. */
static void store(halay_group *group, size_t which, double value) {
  if (which == HYPER_LR && value != group->values.hypers[which]) group->unused_lr = value;
  group->values.hypers[which] = value == 0 ? 0 : value;
  if (which == HYPER_LR) group->has_inherited_lr = false;
}

/* Checks the value for each group whose algorithm has the name, and stores it if `stores`. */
static halay_status set_where_known(halay_optimizer *optimizer, const char *name, double value,
                                    bool stores) {
  size_t which = HYPER_LR;
  bool is_known = false;
  for (size_t i = 0; i < optimizer->model.groups.count; i++) {
    halay_group *group = group_at(optimizer, i);
    if (!hyper_exists(group->algorithm, name)) continue;
    is_known = true;
    TRY(find_and_check(group->algorithm, name, value, &which));
    TRY(check_unscheduled(group, which));
    if (stores) store(group, which, value);
  }
  return is_known ? HALAY_OK : hyper_find(group_at(optimizer, 0)->algorithm, name, &which);
}

halay_status halay_optimizer_set(halay_optimizer *optimizer, const char *name, double value) {
  REQUIRE(optimizer);
  TRY(set_where_known(optimizer, name, value, false));
  return set_where_known(optimizer, name, value, true);
}

halay_status halay_group_set(halay_group *group, const char *name, double value) {
  REQUIRE(group);
  size_t which = HYPER_LR;
  TRY(find_and_check(group->algorithm, name, value, &which));
  if (which == HYPER_MAX_GRAD_NORM || which == HYPER_SKIP_GRAD_NORM)
    return FAIL(HALAY_ERROR_ARGUMENT,
                "%s covers all groups together; set it with halay_optimizer_set", name);
  TRY(check_unscheduled(group, which));
  store(group, which, value);
  return HALAY_OK;
}

halay_status halay_group_set_lr_corrected(halay_group *group, double lr) {
  REQUIRE(group);
  double before = group->values.hypers[HYPER_LR];
  TRY(halay_group_set(group, "lr", lr));
  /* If the rate changes several times before an update, momentum is corrected from the first. */
  if (group->algorithm->corrects_momentum && group->values.lr_before_change == NO_CORRECTION)
    group->values.lr_before_change = before;
  return HALAY_OK;
}

halay_status halay_group_get(const halay_group *group, const char *name, double *value) {
  REQUIRE(group);
  REQUIRE(value);
  size_t which = HYPER_LR;
  TRY(hyper_find(group->algorithm, name, &which));
  *value = group->values.hypers[which];
  return HALAY_OK;
}

halay_status halay_optimizer_get(const halay_optimizer *optimizer, const char *name,
                                 double *value) {
  REQUIRE(optimizer);
  REQUIRE(value);
  for (size_t i = 0; i < optimizer->model.groups.count; i++)
    if (hyper_exists(group_at(optimizer, i)->algorithm, name))
      return halay_group_get(group_at(optimizer, i), name, value);
  return halay_group_get(group_at(optimizer, 0), name, value);
}

static void use_schedule(halay_group *group, halay_schedule *copy) {
  halay_schedule_destroy(group->schedule);
  group->schedule = schedule_share(copy);
}

halay_status halay_group_set_schedule(halay_group *group, const halay_schedule *schedule) {
  REQUIRE(group);
  halay_schedule *copy = NULL;
  TRY(schedule_copy(schedule, &copy));
  use_schedule(group, copy);
  halay_schedule_destroy(copy);
  return HALAY_OK;
}

halay_status halay_optimizer_set_schedule(halay_optimizer *optimizer,
                                          const halay_schedule *schedule) {
  REQUIRE(optimizer);
  TRY(halay_group_set_schedule(group_at(optimizer, 0), schedule));
  for (size_t i = 1; i < optimizer->model.groups.count; i++)
    use_schedule(group_at(optimizer, i), group_at(optimizer, 0)->schedule);
  return HALAY_OK;
}

halay_status groups_follow_schedules(halay_optimizer *optimizer) {
  for (size_t i = 0; i < optimizer->model.groups.count; i++) {
    halay_group *group = group_at(optimizer, i);
    double lr = 0;
    if (group->schedule) {
      TRY(halay_schedule_rate(group->schedule, optimizer->steps.applied, &lr));
      store(group, HYPER_LR, lr);
    }
    group->unused_lr = NAN;
  }
  return HALAY_OK;
}

halay_status halay_param_set_group(halay_param *param, halay_group *group) {
  TRY(param_check_trained(param, __func__));
  REQUIRE(group);
  if (group->optimizer != param->optimizer)
    return FAIL(HALAY_ERROR_ARGUMENT,
                "%s: tensor '%s' and the group belong to different optimizers", __func__,
                param->name);
  if (is_committed(param) && group->algorithm != algorithm_of(param))
    return FAIL(HALAY_ERROR_ARGUMENT,
                "tensor '%s' was committed for %s, so it cannot move to a group of %s", param->name,
                algorithm_of(param)->name, group->algorithm->name);
  param->group = group;
  param->optimizer->model.assignment_digest = 0;
  return HALAY_OK;
}

halay_status groups_broadcast(halay_optimizer *optimizer, int root, bool replaces_own) {
  group_values *from_root = &optimizer->context->incoming_values;
  for (size_t i = 0; i < optimizer->model.groups.count; i++) {
    *from_root = group_at(optimizer, i)->values;
    TRY(comm_broadcast(optimizer->context->comm, from_root, sizeof *from_root, root));
    if (replaces_own) group_restore(group_at(optimizer, i), *from_root);
  }
  return HALAY_OK;
}

void groups_use_corrections(halay_optimizer *optimizer, int64_t step) {
  for (size_t i = 0; i < optimizer->model.groups.count; i++) {
    halay_group *group = group_at(optimizer, i);
    group->used_corrections[step % MAX_STEPS_TO_TAKE_BACK] = group->values.lr_before_change;
    group->values.lr_before_change = NO_CORRECTION;
  }
}

void groups_restore_corrections(halay_optimizer *optimizer, int64_t step) {
  for (size_t i = 0; i < optimizer->model.groups.count; i++) {
    halay_group *group = group_at(optimizer, i);
    double used = group->used_corrections[step % MAX_STEPS_TO_TAKE_BACK];
    if (used != NO_CORRECTION) group->values.lr_before_change = used;
  }
}

uint64_t assignment_digest_from(const halay_optimizer *optimizer, size_t first) {
  uint64_t digest = 0;
  for (size_t i = first; i < optimizer->model.params.count; i++) {
    const halay_param *param = optimizer->model.params.items[i];
    if (param->kind == PARAM_VARIABLE) continue;
    size_t role[] = {param->group->index, param->no_decay, param->no_adapt};
    digest = hash_bytes(role, sizeof role, digest);
  }
  return digest | 1;
}

uint64_t assignment_digest(halay_optimizer *optimizer) {
  if (optimizer->model.assignment_digest == 0)
    optimizer->model.assignment_digest = assignment_digest_from(optimizer, 0);
  return optimizer->model.assignment_digest;
}
