/* Things of the program's whose state goes into checkpoints. */
#include "runtime/checkpoint/resume_checks.h"
#include "runtime/checkpoint/safetensors.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

bool checkpoints_tracks(const halay_optimizer *optimizer, const char *name) {
  for (size_t i = 0; i < optimizer->tracked_states.count; i++)
    if (strcmp(((const tracked_state *)optimizer->tracked_states.items[i])->name, name) == 0)
      return true;
  return false;
}

json_t *checkpoints_tracked_names(const halay_optimizer *optimizer) {
  json_t *names = json_object();
  for (size_t i = 0; i < optimizer->tracked_states.count; i++) {
    const tracked_state *tracked = optimizer->tracked_states.items[i];
    names = json_with_field(names, tracked->name, json_true());
  }
  return names;
}

halay_status checkpoints_restore_state(const halay_checkpoints *self, const tracked_state *tracked,
                                       json_t *saved, bool applies) {
  bool starts_afresh = checkpoints_is_change_allowed(self, tracked->name) &&
                       tracked->restore(tracked->self, saved, false) == HALAY_ERROR_FILE;
  return starts_afresh ? HALAY_OK
                       : failing_in(tracked->name, tracked->restore(tracked->self, saved, applies));
}

static halay_status restore_if_loaded(const halay_optimizer *optimizer,
                                      const tracked_state *tracked) {
  if (checkpoints_tracks(optimizer, tracked->name))
    return FAIL(HALAY_ERROR_ORDER, "the checkpoints already track the %s", tracked->name);
  if (!optimizer->checkpoints) return HALAY_OK;
  json_t *saved =
      json_object_get(json_object_get(optimizer->checkpoints->loaded, "parts"), tracked->name);
  if (!saved) return HALAY_OK;
  TRY(checkpoints_restore_state(optimizer->checkpoints, tracked, saved, false));
  if (json_object_set(optimizer->checkpoints->restored_names, tracked->name, json_true()) != 0)
    return OUT_OF_MEMORY("checkpoints");
  return checkpoints_restore_state(optimizer->checkpoints, tracked, saved, true);
}

halay_status checkpoints_track(halay_optimizer *optimizer, const char *prefix, const char *name,
                               tracked_state methods, tracked_state *tracked) {
  if (tracked->tracked_by)
    return FAIL(HALAY_ERROR_ORDER, "checkpoints already track the %s", tracked->name);
  TRY(safetensors_check_name(name));
  TRY(list_reserve(&optimizer->tracked_states));
  if (asprintf(&methods.name, "%s%s", prefix, name) < 0) return OUT_OF_MEMORY("checkpoints");
  halay_status status = restore_if_loaded(optimizer, &methods);
  if (status != HALAY_OK) {
    free(methods.name);
    return status;
  }
  *tracked = methods;
  tracked->tracked_by = optimizer;
  return list_append(&optimizer->tracked_states, tracked);
}

void checkpoints_untrack(tracked_state *tracked) {
  if (tracked->tracked_by) list_remove(&tracked->tracked_by->tracked_states, tracked);
  free(tracked->name);
  *tracked = (tracked_state){0};
}
