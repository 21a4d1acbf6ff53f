/* Things of the program's whose state goes into checkpoints. */
#include "runtime/checkpoint/changes.h"
#include "runtime/checkpoint/safetensors.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

bool checkpoints_tracks(const halay_optimizer *optimizer, const char *name) {
  for (size_t i = 0; i < optimizer->checkpoint_parts.count; i++)
    if (strcmp(((const checkpoint_part *)optimizer->checkpoint_parts.items[i])->name, name) == 0)
      return true;
  return false;
}

json_t *checkpoints_part_names(const halay_optimizer *optimizer) {
  json_t *names = json_object();
  for (size_t i = 0; i < optimizer->checkpoint_parts.count; i++) {
    const checkpoint_part *part = optimizer->checkpoint_parts.items[i];
    if (json_object_set(names, part->name, json_true()) == 0) continue;
    json_decref(names);
    return NULL;
  }
  return names;
}

halay_status checkpoints_restore_part(const halay_checkpoints *self, const checkpoint_part *part,
                                      json_t *saved, bool applies) {
  bool starts_afresh = changes_allows(self, part->name) &&
                       part->restore(part->self, saved, false) == HALAY_ERROR_FILE;
  return starts_afresh ? HALAY_OK
                       : failing_in(part->name, part->restore(part->self, saved, applies));
}

static halay_status admit(const halay_optimizer *optimizer, const checkpoint_part *part) {
  if (checkpoints_tracks(optimizer, part->name))
    return FAIL(HALAY_ERROR_ORDER, "the checkpoints already track the %s", part->name);
  if (!optimizer->checkpoints) return HALAY_OK;
  json_t *saved =
      json_object_get(json_object_get(optimizer->checkpoints->loaded, "parts"), part->name);
  if (!saved) return HALAY_OK;
  TRY(checkpoints_restore_part(optimizer->checkpoints, part, saved, false));
  if (json_object_set(optimizer->checkpoints->restored_parts, part->name, json_true()) != 0)
    return OUT_OF_MEMORY("checkpoints");
  return checkpoints_restore_part(optimizer->checkpoints, part, saved, true);
}

halay_status checkpoints_track(halay_optimizer *optimizer, const char *prefix, const char *name,
                               checkpoint_part methods, checkpoint_part *part) {
  if (part->tracker) return FAIL(HALAY_ERROR_ORDER, "checkpoints already track the %s", part->name);
  TRY(safetensors_check_name(name));
  TRY(list_reserve(&optimizer->checkpoint_parts));
  if (asprintf(&methods.name, "%s%s", prefix, name) < 0) return OUT_OF_MEMORY("checkpoints");
  halay_status status = admit(optimizer, &methods);
  if (status != HALAY_OK) {
    free(methods.name);
    return status;
  }
  *part = methods;
  part->tracker = optimizer;
  return list_append(&optimizer->checkpoint_parts, part);
}

void checkpoints_untrack(checkpoint_part *part) {
  if (part->tracker) list_remove(&part->tracker->checkpoint_parts, part);
  free(part->name);
  *part = (checkpoint_part){0};
}
