#include "bench/c/variant.h"

#include "cli/errors.h"

static bool add_tensors(halay_optimizer *optimizer, const step_config *config, float *weights,
                        float *grads) {
  const workload *model = &config->model;
  for (size_t i = 0, at = 0; i < model->count; at += model->tensors[i++].length) {
    const workload_tensor *tensor = &model->tensors[i];
    halay_status status =
        weights ? halay_optimizer_adopt(optimizer, tensor->name, HALAY_F32, tensor->shape,
                                        tensor->ndim, weights + at, grads + at, NULL)
                : halay_optimizer_add(optimizer, tensor->name, config->dtype, tensor->shape,
                                      tensor->ndim, NULL);
    if (status != HALAY_OK)
      return fail("%s, line %zu: %s", model->path, tensor->line, halay_last_error());
  }
  return true;
}

halay_optimizer *create_optimizer(const step_config *config, halay_context *context, float *weights,
                                  float *grads) {
  halay_optimizer *optimizer = NULL;
  halay_optimizer_options options = {HALAY_OPTIMIZER_DEFAULTS, .strategy = config->strategy,
                                     .compression = config->compression};
  check(halay_optimizer_create(context, config->optimizer, &options, &optimizer));
  check(halay_optimizer_set(optimizer, "lr", BENCH_LR));
  check(halay_optimizer_set(optimizer, "weight_decay", BENCH_WEIGHT_DECAY));
  check(halay_optimizer_set(optimizer, "max_grad_norm", config->max_grad_norm));
  if (config->has_dynamic_scale)
    check(halay_optimizer_set_loss_scale(
        optimizer,
        &(halay_loss_scale){HALAY_LOSS_SCALE_DEFAULTS, .mode = HALAY_SCALE_DYNAMIC, .scale = 1}));
  check_all(config->context, add_tensors(optimizer, config, weights, grads));
  check_all(config->context, halay_optimizer_commit(optimizer) == HALAY_OK);
  return optimizer;
}
