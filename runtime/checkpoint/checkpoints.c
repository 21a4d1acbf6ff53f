#include "runtime/checkpoint/checkpoints.h"

#include "runtime/checkpoint/safetensors.h"
#include "runtime/memory.h"
#include "runtime/step/clip_result.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

void checkpoints_unlock(halay_checkpoints *self) {
  if (!self || self->run.lock < 0) return;
  /* Closing alone would leave the lock with any child that the program has forked. */
  flock(self->run.lock, LOCK_UN);
  close(self->run.lock);
  self->run.lock = -1;
}

void checkpoints_destroy(halay_checkpoints *self) {
  if (!self) return;
  checkpoints_unlock(self);
  blobs_free(&self->blobs);
  json_decref(self->settings);
  json_decref(self->allowed_changes);
  json_decref(self->restored_names);
  json_decref(self->loaded);
  comm_free_buffer(self->optimizer->context->comm, self);
}

void checkpoints_free(halay_optimizer *optimizer) {
  while (optimizer->tracked_states.count > 0)
    checkpoints_untrack(optimizer->tracked_states.items[0]);
  list_clear(&optimizer->tracked_states, NULL);
  checkpoints_destroy(optimizer->checkpoints);
  optimizer->checkpoints = NULL;
}

halay_status checkpoints_check_between_batches(halay_optimizer *optimizer, const char *call) {
  TRY(optimizer_check_ready(optimizer, call));
  TRY(batch_check_empty(&optimizer->batch, call));
  TRY(clip_result_await(optimizer));
  return memory_await_weights(optimizer);
}

/* ---- Settings that a resumed job must match. */

halay_status halay_checkpoints_require_same(halay_checkpoints *checkpoints, const char *name,
                                            const char *value) {
  REQUIRE(checkpoints);
  REQUIRE(name);
  REQUIRE(value);
  TRY(safetensors_check_name(name));
  if (value[0]) TRY(safetensors_check_name(value));
  return json_object_set_new(checkpoints->settings, name, json_string(value)) == 0
             ? HALAY_OK
             : OUT_OF_MEMORY("a setting");
}

halay_status halay_checkpoints_allow_change(halay_checkpoints *checkpoints, const char *name) {
  REQUIRE(checkpoints);
  REQUIRE(name);
  return json_object_set_nocheck(checkpoints->allowed_changes, name, json_true()) == 0
             ? HALAY_OK
             : OUT_OF_MEMORY("a setting");
}

bool checkpoints_is_change_allowed(const halay_checkpoints *self, const char *name) {
  return json_object_get(self->allowed_changes, name) != NULL;
}

/* ---- Tracked state. */

bool checkpoints_tracks(const halay_optimizer *optimizer, const char *name) {
  for (size_t i = 0; i < optimizer->tracked_states.count; i++)
    if (strcmp(((const tracked_state *)optimizer->tracked_states.items[i])->name, name) == 0)
      return true;
  return false;
}

halay_status checkpoints_restore_state(const halay_checkpoints *self, const tracked_state *tracked,
                                       json_t *saved, bool applies) {
  bool starts_afresh = checkpoints_is_change_allowed(self, tracked->name) &&
                       tracked->restore(tracked->self, saved, false) == HALAY_ERROR_FILE;
  return starts_afresh
             ? HALAY_OK
             : prefix_error(tracked->name, tracked->restore(tracked->self, saved, applies));
}

static halay_status restore_if_loaded(const halay_optimizer *optimizer,
                                      const tracked_state *tracked) {
  if (checkpoints_tracks(optimizer, tracked->name))
    return FAIL(HALAY_ERROR_ORDER, "the checkpoints already track the %s", tracked->name);
  const halay_checkpoints *self = optimizer->checkpoints;
  if (!self) return HALAY_OK;
  json_t *saved = json_object_get(json_object_get(self->loaded, "parts"), tracked->name);
  if (!saved) return HALAY_OK;
  TRY(checkpoints_restore_state(self, tracked, saved, false));
  if (json_object_set(self->restored_names, tracked->name, json_true()) != 0)
    return OUT_OF_MEMORY("checkpoints");
  return checkpoints_restore_state(self, tracked, saved, true);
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

/* ---- Blobs. */

halay_status halay_checkpoints_set_blob(halay_checkpoints *checkpoints, const char *name,
                                        const void *data, size_t bytes) {
  REQUIRE(checkpoints);
  REQUIRE(name);
  if (bytes > 0) REQUIRE(data);
  blob *made = NULL;
  TRY(safetensors_check_name(name));
  TRY(blobs_stage(&checkpoints->blobs, name, bytes, &made));
  if (bytes > 0) memcpy(made->staged.data, data, bytes);
  blob_settle(made, true);
  checkpoints->has_unsaved_changes = true;
  return HALAY_OK;
}

halay_status halay_checkpoints_get_blob(const halay_checkpoints *checkpoints, const char *name,
                                        const void **data, size_t *bytes) {
  REQUIRE(checkpoints);
  REQUIRE(name);
  REQUIRE(data);
  REQUIRE(bytes);
  const blob *found = blobs_find(checkpoints->blobs, name);
  *data = found ? found->value.data : NULL;
  *bytes = found ? found->value.bytes : 0;
  return HALAY_OK;
}
