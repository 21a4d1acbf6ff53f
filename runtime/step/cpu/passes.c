/* A step on CPUs, as the fewest passes over memory that its options allow. */
#include "runtime/step/passes.h"

#include "runtime/step/checks/replica_checksum.h"
#include "runtime/step/cpu/pipeline.h"
#include "runtime/step/gradients.h"
#include "runtime/step/launch.h"

/* Ranks share each block's norms, not each shard's, so no sum depends on who owns what. */
static halay_status share_norms(halay_optimizer *optimizer) {
  workspace *work = &optimizer->work;
  return comm_allgather_ragged(optimizer->context->comm, work->tables.norms, work->plan.norm_cuts);
}

static halay_status decide_from_norms(halay_optimizer *optimizer, kernel_op op) {
  kernel_args args = global_step_args(optimizer, op);
  return launch(optimizer, &args);
}

/* The pass before the update, if one is needed. */
static halay_status sum_and_decide(halay_optimizer *optimizer) {
  bool decides = needs_norm_pass(optimizer);
  kernel_op op = decides ? KERNEL_SUM_NORM : KERNEL_SUM;
  optimizer->work.is_summed = true;
  if (optimizer->context->topology->size == 1) {
    TRY(gradients_keep_alone(optimizer));
    if (decides) TRY(launch_on_held(optimizer, op, NULL));
  } else if (optimizer->replicated || decides) {
    TRY(pipeline_run(optimizer, (pass){op, .publishes = optimizer->replicated ? PUBLISH_SUMS
                                                                              : PUBLISH_NOTHING}));
  }
  if (!decides) return HALAY_OK;
  TRY(share_norms(optimizer));
  return decide_from_norms(optimizer, KERNEL_CLIP);
}

static halay_status update_replicated(halay_optimizer *optimizer) {
  TRY(launch_on_held(optimizer, first_update_op(optimizer), NULL));
  if (optimizer->algorithm != LAMB) return HALAY_OK;
  TRY(decide_from_norms(optimizer, KERNEL_LAMB_RATES));
  return launch_on_held(optimizer, KERNEL_LAMB_APPLY, NULL);
}

static halay_status update_sharded(halay_optimizer *optimizer) {
  if (optimizer->algorithm != LAMB)
    return pipeline_run(optimizer,
                        (pass){first_update_op(optimizer), .publishes = PUBLISH_WEIGHTS});
  TRY(pipeline_run(optimizer, (pass){KERNEL_LAMB_MOMENTS, .publishes = PUBLISH_NOTHING}));
  TRY(share_norms(optimizer));
  TRY(decide_from_norms(optimizer, KERNEL_LAMB_RATES));
  return pipeline_run(optimizer, (pass){KERNEL_LAMB_APPLY, .publishes = PUBLISH_WEIGHTS});
}

halay_status cpu_passes_update(halay_optimizer *optimizer) {
  TRY(sum_and_decide(optimizer));
  if (optimizer->work.tables.scalars->skips) return HALAY_OK;
  TRY(holds_all_state(optimizer) ? update_replicated(optimizer) : update_sharded(optimizer));
  return replica_checksum_launch(optimizer, NULL);
}
