#include "runtime/optimizer_lifetime.h"

#include "core/names.h"
#include "core/sized_struct.h"
#include "core/util.h"
#include "runtime/checkpoint/save.h"
#include "runtime/checkpoint/snapshots/stash.h"
#include "runtime/model/groups.h"
#include "runtime/model/params.h"
#include "runtime/model/patterns.h"
#include "runtime/outfeed/feeds.h"
#include "runtime/step/checks/non_finite.h"
#include "runtime/step/matrices/workspace.h"

#include <stdlib.h>

halay_status halay_optimizer_create(halay_context *context, const char *name,
                                    const halay_optimizer_options *options,
                                    halay_optimizer **optimizer) {
  REQUIRE(optimizer);
  *optimizer = NULL;
  REQUIRE(context);
  REQUIRE(name);
  TRY(comm_check(context->comm));
  halay_optimizer_options given;
  const preset *defaults = NULL;
  size_t wanted = STRATEGY_AUTO;
  TRY(sized_struct_read("halay_optimizer_options", options, &given, sizeof given));
  TRY(preset_find(name, &defaults));
  if (given.strategy)
    TRY(names_find("strategy", given.strategy, strategy_names, STRATEGIES, &wanted));

  if ((unsigned)given.compression > HALAY_COMPRESS_BF16)
    return FAIL(HALAY_ERROR_ARGUMENT, "the compression %d is unknown", (int)given.compression);
  if (given.compression && given.reproducible)
    return FAIL(HALAY_ERROR_ARGUMENT,
                "compression rounds each rank's sum, so it cannot be reproducible");

  halay_optimizer *made = malloc(sizeof *made);
  if (!made) return OUT_OF_MEMORY("an optimizer");
  *made = (halay_optimizer){.context = context,
                            .number = context->optimizers_created + 1,
                            .executor = context->gpu ? &gpu_executor : &cpu_executor,
                            .layout = {(sharding_strategy)wanted, given.reproducible,
                                       given.borrows_gradients != 0, given.compression,
                                       .bucket_bytes = given.bucket_bytes},
                            .scaler = scaler_without_scaling()};
  halay_status status = groups_init(made, defaults);
  if (status == HALAY_OK) status = patterns_init(made, defaults);
  if (status == HALAY_OK) status = list_append(&context->optimizers, made);
  if (status != HALAY_OK) {
    optimizer_free(made);
    return status;
  }
  if (context->optimizers_created++ == 0) context->engine->step = 1;
  *optimizer = made;
  return HALAY_OK;
}

void optimizer_free(void *item) {
  halay_optimizer *optimizer = item;
  checkpoints_free(optimizer);
  feeds_clear(optimizer);
  log_queue_free(&optimizer->log_queue);
  if (optimizer->executor->release) optimizer->executor->release(optimizer);
  stash_free(optimizer->stash);
  matrix_workspace_free(optimizer->work.matrices);
  workspace_free(&optimizer->work);
  plan_free(&optimizer->layout.plan);
  list_clear(&optimizer->layout.sections, section_free);
  params_free(optimizer);
  list_clear(&optimizer->model.groups, group_free);
  list_clear(&optimizer->model.algorithms, NULL);
  patterns_clear(&optimizer->model.no_decay);
  patterns_clear(&optimizer->model.no_adapt);
  free(optimizer);
}

/* If the save and a step have both failed, the step's error is returned. */
halay_status optimizer_finish(halay_optimizer *optimizer) {
  halay_status saving = checkpoints_finish(optimizer->checkpoints);
  return first_failure(non_finite_check_unreported(optimizer), saving);
}

static halay_status destroy(halay_optimizer *optimizer) {
  halay_context *context = optimizer->context;
  TRY(optimizer_check_call(optimizer, (call_check){.call = "halay_optimizer_destroy"}));
  TRY(optimizer_finish(optimizer));
  TRY(log_queue_finish(&optimizer->log_queue, context->comm));
  if (context->gpu) TRY(gpu_drain(context->gpu));
  list_remove(&context->optimizers, optimizer);
  optimizer_free(optimizer);
  return HALAY_OK;
}

halay_status halay_optimizer_destroy(halay_optimizer *optimizer) {
  if (!optimizer) return HALAY_OK;
  op_engine *engine = optimizer->context->engine;
  TRY(engine_begin_exclusive_call_without_deadline(engine, __func__));
  return engine_end_exclusive_call(engine, destroy(optimizer));
}

const char *halay_optimizer_strategy(const halay_optimizer *optimizer) {
  REQUIRE_OR(optimizer, NULL);
  return strategy_names[optimizer->layout.strategy];
}

halay_status halay_optimizer_memory(const halay_optimizer *optimizer, halay_memory_report *report) {
  REQUIRE(optimizer);
  REQUIRE(report);
  TRY(sized_struct_check("halay_memory_report", report));
  op_engine *engine = optimizer->context->engine;
  pthread_mutex_lock(&engine->progress_lock); /* the first named operation adds staging */
  halay_memory_report used = {.staging_bytes =
                                  transports_staging_bytes(context_transports(optimizer->context)) +
                                  transports_staging_bytes(&optimizer->context->local.transports)};
  pthread_mutex_unlock(&engine->progress_lock);
  if (optimizer->work.gpu) used.staging_bytes = optimizer->work.device.staging_bytes;
  if (optimizer->work.matrices) used.state_bytes += optimizer->work.matrices->bytes;
  for (size_t i = 0; i < optimizer->layout.sections.count; i++) {
    const section *part = section_at(optimizer, i);
    for (size_t slot = 0; slot < STATE_SLOTS; slot++)
      if (part->state[slot]) used.state_bytes += part->state_bytes;
    if (part->scratch) used.state_bytes += part->state_bytes;
    for (size_t level = 0; level < MAX_ACCUMULATORS; level++)
      if (part->accumulators[level]) used.accumulator_bytes += accumulator_bytes(part);
  }
  for (size_t i = 0; i < optimizer->model.trained.count; i++)
    for (size_t slot = 0; slot < STATE_SLOTS; slot++)
      if (trained_at(optimizer, i)->layout.written_state[slot])
        used.state_bytes += trained_at(optimizer, i)->length * sizeof(float);
  sized_struct_write(report, &used, sizeof used);
  return HALAY_OK;
}
