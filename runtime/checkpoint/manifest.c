/* Each section has a pair of functions: describe_* writes a field, and restore_* checks and applies
 * it. */
#include "runtime/checkpoint/manifest.h"

#include "core/names.h"
#include "core/util.h"
#include "runtime/checkpoint/manifest_file.h"
#include "runtime/checkpoint/resume_checks.h"
#include "runtime/checkpoint/weights.h"
#include "runtime/model/groups.h"

#include <stdio.h>
#include <string.h>

static halay_status check_count(const char *field, json_int_t count) {
  return count >= 0 && count <= INT64_MAX / 2 ? HALAY_OK
                                              : FAIL(HALAY_ERROR_FILE, "%s is %lld", field, count);
}

/* ---- Algorithms. The manifest names group 0's. A group or tensor with another names its own. */

static const char *first_algorithm_name(const halay_optimizer *optimizer) {
  return group_at(optimizer, 0)->algorithm->checkpoint_name;
}

/* A string or NULL, for json_pack's "s*". */
static const char *describe_algorithm(const halay_group *group) {
  bool differs = group->algorithm != group_at(group->optimizer, 0)->algorithm;
  return differs ? group->algorithm->checkpoint_name : NULL;
}

static halay_status check_algorithm(const halay_group *group, json_t *saved, const char *subject) {
  const char *name = first_algorithm_name(group->optimizer);
  TRY(json_take(saved, "{s?s}", "optimizer", &name));
  if (strcmp(name, group->algorithm->checkpoint_name) == 0) return HALAY_OK;
  return FAIL(HALAY_ERROR_FILE, "%s was saved by %.100s, but has %s now", subject, name,
              group->algorithm->checkpoint_name);
}

/* ---- Tensors. */

static json_t *describe_tensors(const halay_optimizer *optimizer) {
  json_t *all = json_object();
  for (size_t i = 0; i < optimizer->model.params.count; i++) {
    const halay_param *param = optimizer->model.params.items[i];
    all = json_with_field(
        all, param->name,
        json_pack("{ss so sb sI ss*}", "dtype", safetensors_type_name(param->dtype), "shape",
                  json_shape(param->shape, param->ndim), "trained", param->kind != PARAM_VARIABLE,
                  "updates", (json_int_t)param->updates.count, "optimizer",
                  describe_algorithm(param->group)));
  }
  return all;
}

static halay_status restore_tensor(halay_param *param, json_t *saved, bool applies) {
  const char *type = "";
  json_t *shape = NULL;
  int is_trained = 0;
  json_int_t updates = 0;
  tensor_spec spec;
  if (!saved) return FAIL(HALAY_ERROR_FILE, "it has no tensor '%s'", param->name);
  TRY(json_take(saved, "{ss so sb sI}", "dtype", &type, "shape", &shape, "trained", &is_trained,
                "updates", &updates));
  TRY(tensor_spec_read(param->name, type, shape, &spec));
  TRY(weights_check_spec(param, &spec, false));
  if (is_trained != (param->kind != PARAM_VARIABLE))
    return FAIL(HALAY_ERROR_FILE, "tensor '%s' is %s there", param->name,
                is_trained ? "trained" : "a variable");
  TRY(check_count("updates", updates));
  char subject[HALAY_MAX_NAME_BYTES + 16];
  snprintf(subject, sizeof subject, "tensor '%s'", param->name);
  TRY(check_algorithm(param->group, saved, subject));
  if (applies) set_update_count(param, updates);
  return HALAY_OK;
}

static halay_status restore_tensors(halay_optimizer *optimizer, json_t *all, bool is_for_framework,
                                    bool applies) {
  for (size_t i = 0; i < optimizer->model.params.count; i++) {
    halay_param *param = optimizer->model.params.items[i];
    json_t *saved = json_object_get(all, param->name);
    if (saved || !is_for_framework)
      TRY(restore_tensor(param, saved, applies));
    else if (applies)
      set_update_count(param, 0);
  }
  FOR_EACH_KEY(name, all) {
    if (!is_for_framework && !halay_optimizer_find(optimizer, name))
      return FAIL(HALAY_ERROR_FILE, "it has tensor '%.1100s', which this model lacks", name);
  }
  return HALAY_OK;
}

/* ---- Hyperparameters. */

static const char correction_key[] = "lr_before_change";

static json_t *describe_groups(const halay_optimizer *optimizer) {
  json_t *all = json_array();
  for (size_t i = 0; i < optimizer->model.groups.count; i++) {
    const group_values *values = &group_at(optimizer, i)->values;
    const algorithm_descriptor *algorithm = group_at(optimizer, i)->algorithm;
    json_t *group = json_pack("{sf ss*}", correction_key, values->lr_before_change, "optimizer",
                              describe_algorithm(group_at(optimizer, i)));
    for (size_t which = 0; which < MAX_HYPERS; which++)
      if (algorithm->hypers[which].name)
        group =
            json_with_field(group, algorithm->hypers[which].name, json_real(values->hypers[which]));
    all = json_with_item(all, group);
  }
  return all;
}

static halay_status restore_groups(halay_optimizer *optimizer, json_t *all, bool applies) {
  if (json_array_size(all) != optimizer->model.groups.count)
    return FAIL(HALAY_ERROR_FILE, "it has %zu group(s), but this optimizer has %zu",
                json_array_size(all), optimizer->model.groups.count);
  for (size_t i = 0; i < optimizer->model.groups.count; i++) {
    const algorithm_descriptor *algorithm = group_at(optimizer, i)->algorithm;
    char subject[32];
    snprintf(subject, sizeof subject, "group %zu", i);
    TRY(check_algorithm(group_at(optimizer, i), json_array_get(all, i), subject));
    /* A hyperparameter that an older release did not save keeps its current value. */
    group_values values = group_at(optimizer, i)->values;
    TRY(json_take(json_array_get(all, i), "{sF}", correction_key, &values.lr_before_change));
    for (size_t which = 0; which < MAX_HYPERS; which++) {
      const char *name = algorithm->hypers[which].name;
      double before = values.hypers[which];
      if (!name) continue;
      TRY(json_take(json_array_get(all, i), "{s?F}", name, &values.hypers[which]));
      TRY(hyper_check_value(algorithm, which, values.hypers[which]));
      /* The learning rate is expected to differ, so it gets no warning. */
      if (applies && i == 0 && which != HYPER_LR && values.hypers[which] != before)
        LOG_ONCE(
            optimizer->context, HALAY_LOG_WARNING,
            "the checkpoint's %s of %g replaces this run's %g; to change it, set it after the load",
            name, values.hypers[which], before);
    }
    if (applies) group_restore(group_at(optimizer, i), values);
  }
  return HALAY_OK;
}

/* ---- The loss scale. */

static json_t *describe_loss_scale(const halay_optimizer *optimizer) {
  const halay_loss_scale *scale = &optimizer->scaler.current;
  return json_pack("{ss sf sI sI sf sf sI sI}", "mode", loss_scale_mode_names[scale->mode], "scale",
                   scale->scale, "counter", (json_int_t)scale->counter, "period",
                   (json_int_t)scale->period, "factor", scale->factor, "min_scale",
                   scale->min_scale, "max_skips", (json_int_t)scale->max_skips, "skips_at_floor",
                   (json_int_t)optimizer->scaler.skips_at_floor);
}

static halay_status restore_loss_scale(halay_optimizer *optimizer, json_t *saved, bool applies) {
  halay_loss_scale scale = {HALAY_LOSS_SCALE_DEFAULTS};
  const char *mode_name = "";
  size_t mode = 0;
  json_int_t counter = 0;
  json_int_t period = 0;
  json_int_t max_skips = 0;
  json_int_t skips = 0;
  TRY(json_take(saved, "{ss sF sI sI sF sF sI sI}", "mode", &mode_name, "scale", &scale.scale,
                "counter", &counter, "period", &period, "factor", &scale.factor, "min_scale",
                &scale.min_scale, "max_skips", &max_skips, "skips_at_floor", &skips));
  TRY(names_find("loss scale", mode_name, loss_scale_mode_names, LENGTH(loss_scale_mode_names),
                 &mode));
  TRY(check_count("skips_at_floor", skips));
  scale.mode = (halay_scale_mode)mode;
  scale.counter = counter;
  scale.period = period;
  scale.max_skips = max_skips;
  TRY(loss_scale_read(&scale, &scale));
  /* A scale of another kind stays as the program set it, and resume_check_setup reports that. */
  if (applies && resume_has_same_loss_scale(optimizer, saved))
    scaler_restore(&optimizer->scaler, (loss_scaler){scale, skips});
  return HALAY_OK;
}

/* ---- Tracked state, which the file calls "parts". */

static json_t *describe_tracked_states(const halay_checkpoints *from) {
  json_t *all = json_object();
  for (size_t i = 0; i < from->optimizer->tracked_states.count; i++) {
    const tracked_state *tracked = from->optimizer->tracked_states.items[i];
    json_t *saved = tracked->save(tracked->self);
    all = json_with_field(all, tracked->name,
                          tracked->save_per_rank ? json_with_field(saved, "by_rank", json_array())
                                                 : saved);
  }
  return all;
}

halay_status manifest_begin_fragment(const halay_checkpoints *from, json_t **fragment) {
  json_t *own = json_object();
  for (size_t i = 0; i < from->optimizer->tracked_states.count; i++) {
    const tracked_state *tracked = from->optimizer->tracked_states.items[i];
    if (tracked->save_per_rank)
      own = json_with_field(own, tracked->name, tracked->save_per_rank(tracked->self));
  }
  *fragment = json_pack("{s{} so}", "files", "parts", own);
  return *fragment ? HALAY_OK : OUT_OF_MEMORY("a checkpoint");
}

halay_status manifest_merge_fragment(json_t *manifest, json_t *fragment) {
  bool is_taken = json_object_update(json_object_get(manifest, "files"),
                                     json_object_get(fragment, "files")) == 0;
  json_t *own = json_object_get(fragment, "parts");
  FOR_EACH_KEY(name, own) {
    json_t *by_rank =
        json_object_get(json_object_get(json_object_get(manifest, "parts"), name), "by_rank");
    is_taken &= !by_rank || json_array_append(by_rank, json_object_get(own, name)) == 0;
  }
  return is_taken ? HALAY_OK : OUT_OF_MEMORY("a checkpoint");
}

static halay_status restore_tracked_states(halay_checkpoints *to, json_t *all, bool applies) {
  for (size_t i = 0; i < to->optimizer->tracked_states.count; i++) {
    const tracked_state *tracked = to->optimizer->tracked_states.items[i];
    json_t *saved = json_object_get(all, tracked->name);
    if (saved) TRY(checkpoints_restore_state(to, tracked, saved, applies));
  }
  return HALAY_OK;
}

/* ---- The whole manifest. */

halay_status manifest_describe(const halay_checkpoints *from, json_t **manifest) {
  const halay_optimizer *optimizer = from->optimizer;
  TRY(groups_check(optimizer));
  *manifest = json_pack(
      "{sI so ss sI sI so so so so s{}}", "run", (json_int_t)from->run.id, "settings",
      resume_describe_settings(from), "optimizer", first_algorithm_name(optimizer), "steps",
      (json_int_t)optimizer->steps.taken, "applied_steps", (json_int_t)optimizer->steps.applied,
      "loss_scale", describe_loss_scale(optimizer), "groups", describe_groups(optimizer), "parts",
      describe_tracked_states(from), "tensors", describe_tensors(optimizer), "files");
  return *manifest ? HALAY_OK : OUT_OF_MEMORY("a checkpoint");
}

halay_status manifest_check_size(const halay_optimizer *optimizer) {
  json_auto_t *tensors = json_pack("{so}", "tensors", describe_tensors(optimizer));
  size_t bytes = tensors ? json_dumpb(tensors, NULL, 0, MANIFEST_LAYOUT) : 0;
  if (bytes == 0) return OUT_OF_MEMORY("a checkpoint");
  /* Leave room for update counts that grow, for each rank's files, and for the other fields. */
  bytes +=
      16 * optimizer->model.params.count + KIB * (size_t)optimizer->context->topology->size + MIB;
  return checkpoint_check_json_size(MANIFEST_FILE, bytes);
}

static halay_status restore_optimizer(halay_optimizer *optimizer, json_t *manifest,
                                      bool is_for_framework, bool applies) {
  const char *key = "";
  json_int_t steps = 0;
  json_int_t applied_steps = 0;
  TRY(json_take(manifest, "{ss sI sI}", "optimizer", &key, "steps", &steps, "applied_steps",
                &applied_steps));
  TRY(check_count("steps", steps));
  TRY(check_count("applied_steps", applied_steps));
  if (is_for_framework && optimizer->model.trained.count == 0) return HALAY_OK;
  if (strcmp(key, first_algorithm_name(optimizer)) != 0)
    return FAIL(HALAY_ERROR_FILE, "it was saved by %.100s, but this optimizer is %s", key,
                first_algorithm_name(optimizer));
  TRY(prefix_error(
      "this is another model's checkpoint",
      restore_tensors(optimizer, json_object_get(manifest, "tensors"), is_for_framework, applies)));
  if (is_for_framework) return HALAY_OK;
  TRY(restore_groups(optimizer, json_object_get(manifest, "groups"), applies));
  return restore_loss_scale(optimizer, json_object_get(manifest, "loss_scale"), applies);
}

halay_status manifest_restore(halay_checkpoints *to, json_t *manifest, bool is_for_framework,
                              bool applies) {
  TRY(restore_optimizer(to->optimizer, manifest, is_for_framework, applies));
  return restore_tracked_states(to, json_object_get(manifest, "parts"), applies);
}
