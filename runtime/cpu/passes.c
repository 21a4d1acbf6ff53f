/* A step on CPUs, as the fewest passes over memory that its options allow. */
#include "runtime/passes.h"

#include "runtime/cpu/pipeline.h"
#include "runtime/launch.h"
#include "runtime/replica_watch.h"

/* Ranks share each block's norms, not each shard's, so no sum depends on who owns what. */
static halay_status share_norms(halay_optimizer *optimizer) {
  workspace *work = &optimizer->work;
  return set_allgather_ragged(optimizer->context->set, work->tables.norms, work->plan.norm_cuts);
}

static halay_status decide_from_norms(halay_optimizer *optimizer, kernel_op op) {
  kernel_job job = decision_job(optimizer, op);
  return launch(optimizer, &job);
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

halay_status cpu_passes_update(halay_optimizer *optimizer) {
  TRY(holds_all_state(optimizer) ? update_replicated(optimizer) : update_sharded(optimizer));
  return replica_watch_launch(optimizer, NULL);
}
