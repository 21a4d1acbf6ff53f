#include "runtime/describe.h"

#include "core/containers/hash.h"
#include "core/device/dtype.h"
#include "runtime/model/groups.h"
#include "runtime/model/shapes.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static void describe_param(const halay_param *param, mismatch_details *out) {
  static const char *const kinds[] = {
      [PARAM_OWNED] = "tensor", [PARAM_ADOPTED] = "adopted tensor", [PARAM_VARIABLE] = "variable"};
  char shape[SHAPE_TEXT_BYTES];
  details_add(out, "%s '%s' as %s %s", kinds[param->kind], param->name, dtype_name(param->dtype),
              shape_text(param->shape, param->ndim, shape));
}

static void describe_model_from(const halay_optimizer *optimizer, size_t first_param,
                                mismatch_details *out) {
  details_add(out, "the optimizer %s", group_at(optimizer, 0)->algorithm->name);
  details_add(out, "its tensors on %s", optimizer->context->gpu ? "a GPU" : "the CPU");
  details_add(out, "the strategy %s", strategy_names[optimizer->layout.strategy]);
  details_add(out, "reproducible %s", optimizer->layout.reproducible ? "on" : "off");
  details_add(out, "borrows_gradients %s", optimizer->layout.borrows_gradients ? "on" : "off");
  details_add(out, "compression %d", (int)optimizer->layout.compression);
  details_add(out, "bucket_bytes = %zu", optimizer->layout.bucket_bytes);
  details_add(out, "%zu group(s)", optimizer->model.groups.count);
  for (size_t i = 1; i < optimizer->model.groups.count; i++)
    details_add(out, "%s in group %zu", group_at(optimizer, i)->algorithm->name, i);
  for (size_t i = first_param; i < optimizer->model.params.count; i++)
    describe_param(optimizer->model.params.items[i], out);
  details_add(out, "no further tensor");
}

void describe_model(const void *argument, mismatch_details *out) {
  describe_model_from(argument, 0, out);
}

static void describe_group(const halay_group *group, mismatch_details *out) {
  char text[NUMBER_BYTES];
  const algorithm_descriptor *algorithm = group->algorithm;
  details_add(out, "%s in group %zu", algorithm->name, group->index);
  for (size_t i = 0; i < MAX_HYPERS && algorithm->hypers[i].name; i++)
    details_add(out, "%s = %s in group %zu", algorithm->hypers[i].name,
                format_number(group->values.hypers[i], text), group->index);
  if (group->values.lr_before_change == NO_CORRECTION)
    details_add(out, "no momentum correction in group %zu", group->index);
  else
    details_add(out, "a momentum correction from lr = %s in group %zu",
                format_number(group->values.lr_before_change, text), group->index);
}

static void describe_loss_scale(const halay_loss_scale *scale, mismatch_details *out) {
  details_add(out, "the loss scale %.9g (%s)", scale->scale, loss_scale_mode_names[scale->mode]);
  details_add(out,
              "a loss scale with counter %" PRId64 ", period %" PRId64
              ", factor %.17g, min_scale %.9g and max_skips %" PRId64,
              scale->counter, scale->period, scale->factor, scale->min_scale, scale->max_skips);
}

void describe_hyperparameters(const void *argument, mismatch_details *out) {
  const halay_optimizer *optimizer = argument;
  describe_loss_scale(&optimizer->scaler.current, out);
  details_add(out, "%zu group(s)", optimizer->model.groups.count);
  for (size_t i = 0; i < optimizer->model.groups.count; i++)
    describe_group(group_at(optimizer, i), out);
  for (size_t i = 0; i < optimizer->model.trained.count; i++) {
    const halay_param *param = trained_at(optimizer, i);
    details_add(out, "tensor '%s' in group %zu%s%s", param->name, param->group->index,
                param->no_decay ? " and matching no_decay" : "",
                param->no_adapt ? " and matching no_adapt" : "");
  }
}

static uint64_t hash_values(const halay_optimizer *optimizer, uint64_t assignments) {
  const halay_loss_scale *scale = &optimizer->scaler.current;
  const double numbers[] = {
      scale->mode,   scale->scale,     (double)scale->counter,  (double)scale->period,
      scale->factor, scale->min_scale, (double)scale->max_skips};
  uint64_t digest = hash_bytes(numbers, sizeof numbers, assignments);
  for (size_t i = 0; i < optimizer->model.groups.count; i++) {
    const halay_group *group = group_at(optimizer, i);
    digest = hash_bytes(group->algorithm->name, strlen(group->algorithm->name), digest);
    digest = hash_bytes(&group->values, sizeof group->values, digest);
  }
  return digest | 1;
}

uint64_t hyperparameters_digest(halay_optimizer *optimizer) {
  return hash_values(optimizer, assignment_digest(optimizer));
}

halay_status commit_digest(const halay_optimizer *optimizer, uint64_t *digest) {
  size_t first_new_param = optimizer->model.committed;
  mismatch_details model = {0};
  describe_model_from(optimizer, first_new_param, &model);
  uint64_t values = hash_values(optimizer, assignment_digest_from(optimizer, first_new_param));
  *digest = hash_bytes(model.text, model.bytes, values) | 1;
  free(model.text);
  return model.out_of_memory ? OUT_OF_MEMORY("comparing the ranks") : HALAY_OK;
}
