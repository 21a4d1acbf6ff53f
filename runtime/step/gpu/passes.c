/* A step on GPUs: reduce the buckets, update all that this rank holds at once, publish. The host
 * only queues it. */
#include "runtime/step/passes.h"

#include "collectives/transport/gpu/transport.h"
#include "runtime/step/checks/replica_checksum.h"
#include "runtime/step/gpu/overlap.h"
#include "runtime/step/gpu/workspace.h"
#include "runtime/step/gradients.h"
#include "runtime/step/launch.h"

/* A step without a decision has no copy to the host, and one in every step would slow small models.
 */
enum { STEPS_BETWEEN_COPIES = 8 };

static bool shares_shards(const halay_optimizer *optimizer) {
  return optimizer->context->gpu->transport && !optimizer->replicated;
}

static halay_status decide_from_norms(halay_optimizer *optimizer, kernel_op op,
                                      stream_handle stream) {
  const workspace *work = &optimizer->work;
  gpu_transport *transport = optimizer->context->gpu->transport;
  if (shares_shards(optimizer))
    TRY(transport->allgather(
        transport, &(span){work->on_gpu->tables.norms, work->plan.norm_cuts[work->ranks]}, 1));
  kernel_args args = global_step_args(optimizer, op);
  return launch_on(optimizer, &args, stream);
}

/* With it goes the record of non-finite values, up to the step before. */
static halay_status send_decision_home(const halay_optimizer *optimizer, stream_handle stream) {
  const gpu_workspace *work = optimizer->work.on_gpu;
  const gpu_device *device = work->gpu->device;
  TRY(device->copy(device, &work->pinned->clip_result, work->tables.scalars, sizeof(kernel_scalars),
                   stream));
  return device->record(device, work->clip_result_copied, stream);
}

/* The kernel does nothing if an NCCL call before it was aborted, since its sums would be partial.
 */
static halay_status launch_update(halay_optimizer *optimizer, kernel_op op, stream_handle stream) {
  const gpu_workspace *work = optimizer->work.on_gpu;
  if (work->abort_flag)
    TRY(watchdog_copy_abort_flag(work->gpu->watchdog, work->abort_flag, stream));
  return launch_on_held(optimizer, op, stream);
}

static halay_status update_held(halay_optimizer *optimizer, stream_handle stream) {
  TRY(upload_step_tables(optimizer, stream));
  if (needs_norm_pass(optimizer)) {
    TRY(launch_on_held(optimizer, KERNEL_SUM_NORM, stream));
    TRY(decide_from_norms(optimizer, KERNEL_CLIP, stream));
  }
  if (needs_norm_pass(optimizer) || optimizer->steps % STEPS_BETWEEN_COPIES == 0)
    TRY(send_decision_home(optimizer, stream));
  TRY(launch_update(optimizer, first_update_op(optimizer), stream));
  if (optimizer->algorithm != LAMB) return HALAY_OK;
  TRY(decide_from_norms(optimizer, KERNEL_LAMB_RATES, stream));
  return launch_update(optimizer, KERNEL_LAMB_APPLY, stream);
}

halay_status gpu_passes_gather(halay_optimizer *optimizer) {
  gpu_context *gpu = optimizer->context->gpu;
  if (!gpu->transport) {
    TRY(gradients_complete_all(optimizer));
    return gradients_keep_alone(optimizer);
  }
  optimizer->work.is_summed = true;
  TRY(schedule_finish_reductions(optimizer));
  /* Backward may read the weights after its last gradient is ready. */
  return gpu_order(gpu, gpu->transport->stream, optimizer->stream);
}

halay_status gpu_passes_update(halay_optimizer *optimizer, bool applies) {
  gpu_context *gpu = optimizer->context->gpu;
  stream_handle stream = gpu->transport ? gpu->transport->stream : optimizer->stream;
  if (applies) TRY(update_held(optimizer, stream));
  if (applies) TRY(replica_checksum_launch(optimizer, stream));
  /* From here the gradients, the state and the tables are the caller's stream's again. */
  TRY(gpu_order(gpu, optimizer->stream, stream));
  return applies && shares_shards(optimizer) ? schedule_publish(optimizer) : HALAY_OK;
}
