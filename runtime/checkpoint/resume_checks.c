#include "runtime/checkpoint/resume_checks.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#define UNLESS_ALLOWED "; if that is meant, allow a change of '%.1100s'"

static halay_status compare(const halay_checkpoints *self, const char *name, const char *saved,
                            const char *own) {
  if (strcmp(saved, own) == 0 || checkpoints_is_change_allowed(self, name)) return HALAY_OK;
  return FAIL(
      HALAY_ERROR_FILE,
      "the checkpoint was saved with %.200s = %.1100s, but this run has %.1100s" UNLESS_ALLOWED,
      name, saved, own, name);
}

/* ---- Settings. */

json_t *resume_describe_settings(const halay_checkpoints *self) {
  static const char *const compressions[] = {[HALAY_COMPRESS_NONE] = "none",
                                             [HALAY_COMPRESS_F16] = "float16",
                                             [HALAY_COMPRESS_BF16] = "bfloat16"};
  json_auto_t *all =
      json_pack("{ss ss}", "reproducible", self->optimizer->layout.reproducible ? "on" : "off",
                "compression", compressions[self->optimizer->layout.compression]);
  return json_object_update(all, self->settings) == 0 ? json_incref(all) : NULL;
}

/* A setting that only one of the two jobs has recorded is not compared. */
static halay_status check_settings(const halay_checkpoints *self) {
  json_auto_t *own = resume_describe_settings(self);
  if (!own) return OUT_OF_MEMORY("a setting");
  FOR_EACH_KEY(name, own) {
    json_t *saved = json_object_get(json_object_get(self->loaded, "settings"), name);
    if (json_is_string(saved))
      TRY(compare(self, name, json_string_value(saved),
                  json_string_value(json_object_get(own, name))));
  }
  return HALAY_OK;
}

/* ---- The loss scale. A static scale's value counts as part of its kind, since the program may
 * multiply its loss by the same constant itself. */

enum { KIND_BYTES = 40 };

static const char *scale_kind(const char *mode, double scale, char text[KIND_BYTES]) {
  if (strcmp(mode, loss_scale_mode_names[HALAY_SCALE_STATIC]) != 0) return mode;
  snprintf(text, KIND_BYTES, "static %.9g", scale);
  return text;
}

static const char *own_scale_kind(const halay_optimizer *optimizer, char text[KIND_BYTES]) {
  return scale_kind(loss_scale_mode_names[optimizer->scaler.current.mode],
                    optimizer->scaler.current.scale, text);
}

static const char *saved_scale_kind(json_t *saved, char text[KIND_BYTES]) {
  return scale_kind(json_string_value(json_object_get(saved, "mode")),
                    json_number_value(json_object_get(saved, "scale")), text);
}

bool resume_has_same_loss_scale(const halay_optimizer *optimizer, json_t *saved) {
  char texts[2][KIND_BYTES];
  return strcmp(saved_scale_kind(saved, texts[0]), own_scale_kind(optimizer, texts[1])) == 0;
}

/* ---- Tracked state, and the checks as a whole. */

static halay_status check_tracked_states(const halay_checkpoints *self, json_t *saved_states) {
  const list *states = &self->optimizer->tracked_states;
  for (size_t i = 0; i < states->count; i++) {
    const char *name = ((const tracked_state *)states->items[i])->name;
    if (!json_object_get(saved_states, name) && !checkpoints_is_change_allowed(self, name))
      return FAIL(HALAY_ERROR_FILE,
                  "the checkpoint has no state for the %s, which would start afresh" UNLESS_ALLOWED,
                  name, name);
  }
  FOR_EACH_KEY(name, saved_states) {
    if (!json_object_get(self->restored_names, name) && !checkpoints_is_change_allowed(self, name))
      return FAIL(HALAY_ERROR_FILE,
                  "the checkpoint has the state of the %.1100s, but this run does not track "
                  "it" UNLESS_ALLOWED,
                  name, name);
  }
  return HALAY_OK;
}

halay_status resume_check_setup(const halay_checkpoints *self) {
  if (!self->loaded) return HALAY_OK;
  char texts[2][KIND_BYTES];
  TRY(compare(self, "loss scale",
              saved_scale_kind(json_object_get(self->loaded, "loss_scale"), texts[0]),
              own_scale_kind(self->optimizer, texts[1])));
  /* A checkpoint has rank 0's tracked state, and other ranks may have fewer callbacks. */
  if (self->optimizer->context->topology->rank == 0)
    TRY(check_tracked_states(self, json_object_get(self->loaded, "parts")));
  return check_settings(self);
}

halay_status resume_check_new_weights(const halay_checkpoints *self) {
  if (!self || self->resumed_step <= 0 || checkpoints_is_change_allowed(self, "weights"))
    return HALAY_OK;
  return FAIL(HALAY_ERROR_ORDER,
              "these weights would replace those of step %" PRId64 ", which the run has just "
              "resumed; load them only if no checkpoint was found" UNLESS_ALLOWED,
              self->resumed_step, "weights");
}

halay_status resume_check_step(const halay_checkpoints *self, int64_t step) {
  const list *optimizers = &self->optimizer->context->optimizers;
  for (size_t i = 0; i < optimizers->count && !checkpoints_is_change_allowed(self, "steps"); i++) {
    const halay_checkpoints *other = ((const halay_optimizer *)optimizers->items[i])->checkpoints;
    if (!other || other == self || other->resumed_step < 0 || other->resumed_step == step ||
        checkpoints_is_change_allowed(other, "steps"))
      continue;
    return FAIL(HALAY_ERROR_FILE,
                "%.1500s would resume from step %" PRId64 ", but %.1500s resumed from step %" PRId64
                ", as after a kill between their saves; move the newer checkpoint away, or if the "
                "optimizers step at different rates, allow a change of 'steps'",
                self->folder, step, other->folder, other->resumed_step);
  }
  return HALAY_OK;
}
