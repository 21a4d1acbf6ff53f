/* A step on GPUs reduces the buckets, updates all that this rank holds at once, and then
 * allgathers the weights. The host only queues this work. */
#include "runtime/step/batch/gradients.h"
#include "runtime/step/batch/overlap.h"
#include "runtime/step/checks/replica_check.h"
#include "runtime/step/gpu/bucket.h"
#include "runtime/step/gpu/holders.h"
#include "runtime/step/gpu/workspace.h"
#include "runtime/step/launch.h"
#include "runtime/step/matrices/phase.h"

/* A step with no norm pass has no result to read, but the host still needs the record of non-finite
 * values now and then. A copy in every step would slow small models. */
enum { STEPS_BETWEEN_COPIES = 8 };

/* NULL on one rank. */
static gpu_transport *transport_of(const halay_optimizer *optimizer) {
  return optimizer->context->gpu->transport;
}

/* The update runs on the stream of the transport that allgathers its weights, if there is one. */
static stream_handle update_stream(const halay_optimizer *optimizer) {
  if (holders_transport(optimizer)) return holders_transport(optimizer)->stream;
  return transport_of(optimizer) ? transport_of(optimizer)->stream : optimizer->stream;
}

/* ---- Reducing the gradients. */

static halay_status exchange(halay_optimizer *optimizer, const sendrecv *sendrecvs) {
  gpu_context *gpu = optimizer->context->gpu;
  TRY(gpu_switch_transport(gpu, gpu->transport));
  TRY(gpu_order(gpu, gpu->transport->stream, optimizer->stream));
  TRY(gpu->transport->exchange(gpu->transport, sendrecvs));
  return gpu_order(gpu, optimizer->stream, gpu->transport->stream);
}

static bool can_overlap(const halay_optimizer *optimizer, const section *part) {
  (void)part;
  return transport_of(optimizer) && transport_of(optimizer)->only_queues;
}

static halay_status record_bucket(halay_optimizer *optimizer, size_t bucket) {
  const gpu_device *device = optimizer->context->gpu->device;
  return device->record(device, optimizer->work.gpu->buckets[bucket].completed, optimizer->stream);
}

static halay_status reduce(halay_optimizer *optimizer, size_t bucket, bool as_float32) {
  const section *part = section_at(optimizer, optimizer->layout.plan.buckets[bucket].section);
  optimizer->work.progress[bucket].is_summed = true;
  TRY(gpu_switch_transport(optimizer->context->gpu, transport_of(optimizer)));
  return bucket_reduce(optimizer, bucket, gpu_wire_type(optimizer, part, as_float32));
}

static halay_status reduce_early(halay_optimizer *optimizer, size_t bucket, bool is_last) {
  (void)is_last;
  return reduce(optimizer, bucket, optimizer->work.progress[bucket].as_float32);
}

static halay_status prepare_gradients(halay_optimizer *optimizer) {
  workspace *work = &optimizer->work;
  gpu_context *gpu = optimizer->context->gpu;
  if (!gpu->transport) {
    TRY(complete_remaining_gradients(optimizer));
    return gradients_store_local_sum(optimizer);
  }
  work->is_summed = !optimizer->batch.agreed.are_gradients_equal;
  for (size_t index = optimizer->layout.plan.bucket_count; index-- > 0;) {
    work->gpu->buckets[index].is_active = is_bucket_active(work, &optimizer->layout.plan, index);
    if (!work->gpu->buckets[index].is_active) continue;
    TRY(complete_bucket_once(optimizer, index));
    if (work->is_summed && !work->progress[index].is_summed)
      TRY(reduce(optimizer, index, optimizer->batch.agreed.travels_as_float32));
  }
  TRY(gpu_switch_transport(gpu, holders_transport(optimizer)));
  for (size_t i = 0; i < work->gpu->area_count; i++)
    TRY(gpu_order(gpu, update_stream(optimizer), work->gpu->areas[i].stream));
  /* The backward pass may read the weights after its last gradient is ready. */
  return gpu_order(gpu, update_stream(optimizer), optimizer->stream);
}

/* ---- The update. */

static halay_status launch_on_held(const halay_optimizer *optimizer, kernel_op op,
                                   const algorithm_descriptor *algorithm, stream_handle stream) {
  const gpu_workspace *work = optimizer->work.gpu;
  for (const held_run *run = work->held_runs; run < work->held_runs + work->held_run_count; run++)
    if (algorithm_matches(run->algorithm, algorithm))
      TRY(launch_locally(optimizer, op, run->first, run->end, run->type, stream));
  return HALAY_OK;
}

static halay_status copy_to_host(const halay_optimizer *optimizer, void *pinned, const void *from,
                                 size_t bytes, event_handle copied) {
  const gpu_device *device = optimizer->context->gpu->device;
  TRY(device->copy(device, pinned, from, bytes, update_stream(optimizer)));
  return device->record(device, copied, update_stream(optimizer));
}

/* The copy includes the record of non-finite values, up to the step before. */
static halay_status copy_clip_result(const halay_optimizer *optimizer) {
  const gpu_workspace *work = optimizer->work.gpu;
  return copy_to_host(optimizer, &work->pinned->clip_result, work->tables.scalars,
                      sizeof(kernel_scalars), work->view.clip_result_copied);
}

/* The upload leaves out the record of non-finite values, which lasts from step to step. */
static halay_status begin_update(halay_optimizer *optimizer) {
  const workspace *work = &optimizer->work;
  size_t skipped = sizeof(kernel_non_finite);
  size_t bytes = step_tables_bytes(work->tables.tensor_count, work->coefficient_count);
  TRY(gpu_upload(optimizer->context->gpu, (char *)work->gpu->tables.scalars + skipped,
                 (char *)work->tables.scalars + skipped, bytes - skipped,
                 update_stream(optimizer)));
  /* The checksum comes before the update, after which ranks differ until the allgather. */
  TRY(replica_checksum_launch(optimizer, update_stream(optimizer)));
  if (needs_norm_pass(optimizer) || optimizer->steps.applied % STEPS_BETWEEN_COPIES != 0)
    return HALAY_OK;
  return copy_clip_result(optimizer);
}

/* An update does nothing if an NCCL call before it was aborted, since its sums would be partial. */
static halay_status run_pass(halay_optimizer *optimizer, kernel_op op,
                             const algorithm_descriptor *algorithm) {
  const gpu_workspace *work = optimizer->work.gpu;
  if (work->view.abort_flag && optimizes(op))
    TRY(watchdog_copy_abort_flag(work->gpu->watchdog, work->view.abort_flag,
                                 update_stream(optimizer)));
  return launch_on_held(optimizer, op, algorithm, update_stream(optimizer));
}

static halay_status run_norm_phase(halay_optimizer *optimizer, kernel_op op) {
  const plan *planned = &optimizer->layout.plan;
  span norms = {optimizer->work.gpu->tables.norms, planned->norm_cuts[planned->ranks]};
  if (holders_transport(optimizer)) TRY(holders_allgather(optimizer, &norms, 1));
  TRY(launch_norm_phase(optimizer, op, update_stream(optimizer)));
  return op == KERNEL_CLIP ? copy_clip_result(optimizer) : HALAY_OK;
}

/* The host does not know yet whether the step is skipped, so this runs even then. */
static halay_status run_matrix_phase(halay_optimizer *optimizer,
                                     const algorithm_descriptor *algorithm) {
  gpu_context *gpu = optimizer->context->gpu;
  TRY(gpu_order(gpu, optimizer->stream, update_stream(optimizer)));
  TRY(matrix_phase_run(optimizer, algorithm));
  TRY(gpu_switch_transport(gpu, holders_transport(optimizer)));
  return gpu_order(gpu, update_stream(optimizer), optimizer->stream);
}

/* ---- The new weights. */

/* A group of allgathers pays NCCL's latency once, but cannot overlap the forward pass. */
static size_t end_of_group(const halay_optimizer *optimizer, size_t first) {
  size_t end = first + 1;
  if (optimizer->batch.agreed.overlaps_forward || !bucket_allgathers_in_place(optimizer, first))
    return end;
  while (end < optimizer->layout.plan.bucket_count && end - first < MAX_SPANS &&
         bucket_allgathers_in_place(optimizer, end))
    end++;
  return end;
}

static halay_status allgather_weights(halay_optimizer *optimizer) {
  gpu_workspace *work = optimizer->work.gpu;
  for (size_t i = 0; i < work->area_count; i++)
    TRY(gpu_order(work->gpu, work->areas[i].stream, update_stream(optimizer)));
  for (size_t first = 0, end = 0; first < work->bucket_count; first = end) {
    end = end_of_group(optimizer, first);
    TRY(bucket_allgather(optimizer, first, end));
  }
  work->first_unawaited_bucket = 0;
  return HALAY_OK;
}

static halay_status end_update(halay_optimizer *optimizer, bool applies) {
  const gpu_workspace *work = optimizer->work.gpu;
  if (optimizer->work.has_checksum)
    TRY(copy_to_host(optimizer, &work->pinned->checksum, &work->tables.scalars->checksum,
                     sizeof(uint32_t), work->view.checksum_copied));
  /* From here on the program's stream may use the gradients, the state and the tables again. */
  TRY(gpu_order(work->gpu, optimizer->stream, update_stream(optimizer)));
  return applies && holders_transport(optimizer) ? allgather_weights(optimizer) : HALAY_OK;
}

static halay_status await_weights(halay_optimizer *optimizer, size_t end) {
  gpu_workspace *work = optimizer->work.gpu;
  const gpu_device *device = optimizer->context->gpu->device;
  while (work && work->first_unawaited_bucket < work->bucket_count &&
         optimizer->layout.plan.buckets[work->first_unawaited_bucket].block_cuts[0] < end)
    TRY(device->wait(device, optimizer->stream,
                     work->buckets[work->first_unawaited_bucket++].allgathered));
  return HALAY_OK;
}

static bool is_no_weight_awaited(const halay_optimizer *optimizer) {
  return optimizer->work.gpu->bucket_count > 0 && optimizer->work.gpu->first_unawaited_bucket == 0;
}

static halay_status create_matrix_backend(const halay_context *context, matrix_backend **result) {
  return cuda_matrix_backend_create(context->gpu->device, context->backend, result);
}

const step_executor gpu_executor = {.only_queues = true,
                                    .exchange = exchange,
                                    .prepare_gradients = prepare_gradients,
                                    .begin_update = begin_update,
                                    .run_pass = run_pass,
                                    .run_norm_phase = run_norm_phase,
                                    .run_matrix_phase = run_matrix_phase,
                                    .end_update = end_update,
                                    .can_overlap = can_overlap,
                                    .record_bucket = record_bucket,
                                    .reduce_early = reduce_early,
                                    .launch_on_held = launch_on_held,
                                    .await_weights = await_weights,
                                    .is_no_weight_awaited = is_no_weight_awaited,
                                    .wire_type = gpu_wire_type,
                                    .create_matrix_backend = create_matrix_backend,
                                    .extend = gpu_workspace_create,
                                    .end_commit = gpu_workspace_end_commit,
                                    .release = gpu_workspace_release};
