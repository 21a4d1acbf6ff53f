#include "runtime/step/batch/overlap.h"

#include "collectives/engine/progress.h"
#include "core/util.h"
#include "runtime/model/params.h"
#include "runtime/outfeed/feeds.h"
#include "runtime/sharding/borrowed.h"
#include "runtime/step/batch/gradients.h"
#include "runtime/step/batch/partial_sums.h"

#include <stdio.h>

/* `wanted` is as for gradients_complete. */
static halay_status complete(halay_optimizer *optimizer, size_t index, const uint8_t *wanted) {
  const plan_bucket *planned = &optimizer->layout.plan.buckets[index];
  optimizer->work.progress[index].is_complete = true;
  TRY(gradients_complete(optimizer, planned->section, planned->block_cuts[0],
                         planned->block_cuts[optimizer->layout.plan.ranks], wanted));
  const step_executor *executor = optimizer->executor;
  return executor->record_bucket ? executor->record_bucket(optimizer, index) : HALAY_OK;
}

halay_status complete_bucket_once(halay_optimizer *optimizer, size_t bucket) {
  return optimizer->work.progress[bucket].is_complete
             ? HALAY_OK
             : complete(optimizer, bucket, optimizer->work.is_active);
}

halay_status complete_remaining_gradients(halay_optimizer *optimizer) {
  const plan *planned = &optimizer->layout.plan;
  bool has_begun = false;
  for (size_t i = 0; optimizer->batch.status == BATCH_MARKED_READY && i < planned->bucket_count;
       i++)
    has_begun |= optimizer->work.progress[i].is_complete;
  for (size_t i = 0; has_begun && i < planned->bucket_count; i++)
    TRY(complete_bucket_once(optimizer, i));
  for (size_t i = 0; !has_begun && i < planned->section_count; i++)
    TRY(gradients_complete(optimizer, i, planned->sections[i].first_block,
                           planned->sections[i].end_block, optimizer->work.is_active));
  return HALAY_OK;
}

static halay_status reduce(void *argument, bool is_last) {
  bucket_progress *bucket = argument;
  halay_optimizer *optimizer = bucket->optimizer;
  return optimizer->executor->reduce_early(optimizer, (size_t)(bucket - optimizer->work.progress),
                                           is_last);
}

static halay_status ask_to_reduce(halay_optimizer *optimizer, size_t index) {
  op_engine *engine = optimizer->context->engine;
  bucket_progress *bucket = &optimizer->work.progress[index];
  char name[80];
  halay_handle *task = NULL;
  bucket->optimizer = optimizer;
  bucket->as_float32 =
      optimizer->batch.micro_batches > 0 &&
      section_at(optimizer, optimizer->layout.plan.buckets[index].section)->dtype != HALAY_F32;
  /* Ranks that would send different types submit different names. The task then never runs, and the
   * step reduces the bucket. */
  snprintf(name, sizeof name, "bucket %zu of optimizer %u%s", index, optimizer->number,
           bucket->as_float32 ? ", accumulated" : "");
  const plan *planned = &optimizer->layout.plan;
  const size_t *cuts = planned->buckets[index].block_cuts;
  TRY(borrowed_update_table(optimizer, planned->blocks[cuts[0]].tensor,
                            planned->blocks[cuts[planned->ranks] - 1].tensor + 1));
  TRY(complete(optimizer, index, NULL));
  TRY(handle_create(name, 1, 0, &task));
  task->specs[0].kind = OP_TASK;
  task->process_set = engine->global_set;
  task->task = reduce;
  task->task_group = optimizer;
  task->user = bucket;
  halay_status status = engine_submit(engine, task, false);
  if (status == HALAY_OK) engine_poll(engine, task);
  handle_release(task);
  return status;
}

static halay_status count_ready_blocks(halay_optimizer *optimizer, size_t tensor) {
  const workspace *work = &optimizer->work;
  const kernel_tensor *planned = &optimizer->layout.plan.tensors[tensor];
  const halay_param *param = trained_at(optimizer, tensor);
  if (planned->block_count == 0 ||
      !optimizer->executor->can_overlap(optimizer, section_at(optimizer, param->layout.section)))
    return HALAY_OK;
  /* An early sum would overwrite gradients that an outfeed or the overflow check must read. */
  if (feeds_read_gradients(optimizer) || scaler_is_out_of_skips(&optimizer->scaler, 1))
    return HALAY_OK;
  if (partial_sums_need_exchange(optimizer)) return HALAY_OK;
  size_t first = planned->first_block;
  size_t end = first + planned->block_count;
  for (size_t index = bucket_of(&optimizer->layout.plan, end - 1) + 1,
              lowest = bucket_of(&optimizer->layout.plan, first);
       index-- > lowest;) {
    const size_t *cuts = optimizer->layout.plan.buckets[index].block_cuts;
    bucket_progress *bucket = &work->progress[index];
    bucket->ready_blocks +=
        min_size(end, cuts[optimizer->layout.plan.ranks]) - max_size(first, cuts[0]);
    bucket->has_gradient |= has_grad(param) || param->batch.is_accumulated;
    if (bucket->has_gradient &&
        bucket->ready_blocks == cuts[optimizer->layout.plan.ranks] - cuts[0])
      TRY(ask_to_reduce(optimizer, index));
  }
  return HALAY_OK;
}

halay_status halay_param_ready(halay_param *param) {
  TRY(param_check_trained(param, __func__));
  halay_optimizer *optimizer = param->optimizer;
  TRY(optimizer_check_ready(optimizer, __func__));
  if (param->batch.is_ready)
    return FAIL(HALAY_ERROR_ORDER,
                "%s: '%s' is marked twice in one step; mark it only once its gradient is final, on "
                "the last micro-batch",
                __func__, param->name);
  param->batch.is_ready = true;
  optimizer->batch.status = BATCH_MARKED_READY;
  return count_ready_blocks(optimizer, param->tensor);
}
