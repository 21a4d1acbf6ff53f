/* The step, as the fewest passes over memory that its options allow. */
#include "core/float_mode.h"
#include "core/sized_struct.h"
#include "runtime/gradients.h"
#include "runtime/launch.h"
#include "runtime/pipeline.h"
#include "runtime/rules.h"
#include "runtime/step_header.h"

#include <math.h>
#include <string.h>

static float max_grad_norm(const halay_optimizer *optimizer) {
  return (float)group_at(optimizer, 0)->values.hypers[HYPER_MAX_GRAD_NORM];
}

static kernel_op first_update_op(const halay_optimizer *optimizer) {
  if (is_sgd(optimizer->algorithm)) return KERNEL_SGD;
  return optimizer->algorithm == LAMB ? KERNEL_LAMB_MOMENTS : KERNEL_ADAMW;
}

/* Ranks share each block's norms, not each shard's, so no sum depends on who owns what. */
static halay_status share_norms(halay_optimizer *optimizer) {
  workspace *work = &optimizer->work;
  return set_allgather_ragged(optimizer->context->set, work->tables.norms, work->plan.norm_cuts);
}

static halay_status decide_from_norms(halay_optimizer *optimizer, kernel_op op) {
  return launch(optimizer, &(kernel_job){.op = op,
                                         .tables = &optimizer->work.tables,
                                         .max_grad_norm = max_grad_norm(optimizer)});
}

/* Leaves the summed gradient with each block's owner, or with every rank if replicated. */
static halay_status sum_and_clip(halay_optimizer *optimizer) {
  bool clips = max_grad_norm(optimizer) > 0;
  kernel_op op = clips ? KERNEL_SUM_NORM : KERNEL_SUM;
  publication publishes = optimizer->replicated ? PUBLISH_GRADIENTS : PUBLISH_NOTHING;
  if (optimizer->context->layout->size > 1)
    TRY(pipeline_run(optimizer, (pass){.op = op, .gathers = true, .publishes = publishes}));
  else if (clips)
    TRY(launch_everywhere(optimizer, op));
  if (!clips) return HALAY_OK;
  TRY(share_norms(optimizer));
  return decide_from_norms(optimizer, KERNEL_CLIP);
}

static halay_status update_replicated(halay_optimizer *optimizer) {
  TRY(sum_and_clip(optimizer));
  TRY(launch_everywhere(optimizer, first_update_op(optimizer)));
  if (optimizer->algorithm != LAMB) return HALAY_OK;
  TRY(decide_from_norms(optimizer, KERNEL_LAMB_RATES));
  return launch_everywhere(optimizer, KERNEL_LAMB_APPLY);
}

/* Unless clipping needs the sum first, it happens inside the update's own pass. */
static halay_status update_sharded(halay_optimizer *optimizer) {
  bool clips = max_grad_norm(optimizer) > 0;
  if (clips) TRY(sum_and_clip(optimizer));
  pass first = {.op = first_update_op(optimizer), .gathers = !clips};
  if (optimizer->algorithm != LAMB) first.publishes = PUBLISH_WEIGHTS;
  TRY(pipeline_run(optimizer, first));
  if (optimizer->algorithm != LAMB) return HALAY_OK;
  TRY(share_norms(optimizer));
  TRY(decide_from_norms(optimizer, KERNEL_LAMB_RATES));
  return pipeline_run(optimizer, (pass){.op = KERNEL_LAMB_APPLY, .publishes = PUBLISH_WEIGHTS});
}

static halay_status update(halay_optimizer *optimizer, double divisor) {
  *optimizer->work.tables.scalars =
      (kernel_scalars){.grad_scale = (float)(1 / divisor), .grad_norm = NAN};
  rules_begin_update(optimizer);
  bool holds_all_state = optimizer->replicated || optimizer->context->layout->size == 1;
  TRY(holds_all_state ? update_replicated(optimizer) : update_sharded(optimizer));
  for (size_t i = 0; i < optimizer->groups.count; i++)
    group_at(optimizer, i)->values.lr_before_change = NO_CORRECTION;
  optimizer->steps++;
  return HALAY_OK;
}

static halay_status step(halay_optimizer *optimizer, halay_step_report *report) {
  double divisor = 0;
  TRY(step_header_exchange(optimizer, sized_struct_check("halay_step_report", report), &divisor));
  TRY(gradients_finish(optimizer));

  const workspace *work = &optimizer->work;
  halay_step_report result = {.applied = divisor > 0 &&
                                         memchr(work->is_active, true, optimizer->trained.count),
                              .lr = group_at(optimizer, 0)->values.hypers[HYPER_LR],
                              .momentum = rules_momentum(group_at(optimizer, 0))};
  if (result.applied) TRY(update(optimizer, divisor));
  result.step = optimizer->steps;
  result.grad_norm = result.applied ? work->tables.scalars->grad_norm : NAN;
  sized_struct_write(report, &result, sizeof result);
  return HALAY_OK;
}

halay_status halay_step(halay_optimizer *optimizer, halay_step_report *report) {
  REQUIRE(optimizer);
  fenv_t callers = float_mode_reset();
  halay_status status = step(optimizer, report);
  float_mode_restore(&callers);
  return status;
}
