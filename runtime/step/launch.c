#include "runtime/step/launch.h"

#include "core/util.h"
#include "kernels/ops.h"
#include "runtime/step/gpu/workspace.h"

#include <math.h>

const kernel_tables *device_tables(const halay_optimizer *optimizer) {
  const workspace *work = &optimizer->work;
  return work->on_gpu ? &work->on_gpu->tables : &work->tables;
}

halay_status upload_step_tables(const halay_optimizer *optimizer, stream_handle stream) {
  const workspace *work = &optimizer->work;
  size_t kept = sizeof(kernel_non_finite);
  return gpu_upload(optimizer->context->gpu, (char *)work->on_gpu->tables.scalars + kept,
                    (char *)work->tables.scalars + kept,
                    step_tables_bytes(work->tables.tensor_count, work->coefficient_count) - kept,
                    stream);
}

halay_status upload_updates(const halay_optimizer *optimizer) {
  const workspace *work = &optimizer->work;
  if (!work->on_gpu) return HALAY_OK;
  return gpu_upload(optimizer->context->gpu, work->on_gpu->tables.updates, work->tables.updates,
                    work->tables.tensor_count * sizeof(kernel_update), optimizer->stream);
}

halay_status download_norms(const halay_optimizer *optimizer) {
  const workspace *work = &optimizer->work;
  if (!work->on_gpu) return HALAY_OK;
  return gpu_download(optimizer->context->gpu, work->tables.norms, work->on_gpu->tables.norms,
                      norm_slot_count(work) * sizeof(kernel_norms), optimizer->stream);
}

kernel_args block_args(const halay_optimizer *optimizer, kernel_op op, size_t first, size_t end) {
  static const void *const own_gradient[] = {NULL};
  const plan *planned = &optimizer->work.plan;
  halay_dtype type = first < planned->block_count
                         ? trained_at(optimizer, planned->blocks[first].tensor)->dtype
                         : HALAY_F32;
  return (kernel_args){.op = op,
                       .tables = device_tables(optimizer),
                       .first_block = first,
                       .end_block = end,
                       .tensor_type = type,
                       .source_type = type,
                       .destination_type = type,
                       .sources = own_gradient,
                       .source_count = 1};
}

kernel_args global_step_args(const halay_optimizer *optimizer, kernel_op op) {
  return (kernel_args){.op = op,
                       .tables = device_tables(optimizer),
                       .max_grad_norm =
                           max_grad_norm(optimizer) > 0 ? max_grad_norm(optimizer) : INFINITY,
                       .has_dynamic_scale = may_skip(optimizer)};
}

kernel_op first_update_op(const halay_optimizer *optimizer) {
  switch (optimizer->algorithm) {
  case ADAMW: return KERNEL_ADAMW;
  case LAMB: return KERNEL_LAMB_MOMENTS;
  case PYTORCH_SGD:
  case KERAS_SGD: break;
  }
  return KERNEL_SGD;
}

halay_status launch_on(const halay_optimizer *optimizer, const kernel_args *args,
                       stream_handle stream) {
  backend *runner = optimizer->context->backend;
  return runner->launch(runner, args, stream);
}

halay_status launch(const halay_optimizer *optimizer, const kernel_args *args) {
  return launch_on(optimizer, args, optimizer->stream);
}

halay_status launch_across_types(const halay_optimizer *optimizer, kernel_op op, size_t first,
                                 size_t end, stream_handle stream) {
  for (size_t i = 0; i < optimizer->sections.count && first < end; i++) {
    size_t stop = min_size(optimizer->work.plan.sections[i].end_block, end);
    bool goes_on =
        stop < end && section_at(optimizer, i + 1)->dtype == section_at(optimizer, i)->dtype;
    if (goes_on || stop <= first) continue;
    kernel_args args = block_args(optimizer, op, first, stop);
    args.includes_frozen = true;
    TRY(launch_on(optimizer, &args, stream));
    first = stop;
  }
  return HALAY_OK;
}

bool op_measures(const halay_optimizer *optimizer, kernel_op op) {
  return optimizer->work.measures &&
         op == (needs_norm_pass(optimizer) ? KERNEL_SUM_NORM : first_update_op(optimizer));
}

static halay_status launch_on_run(const halay_optimizer *optimizer, kernel_op op, size_t first,
                                  size_t end, halay_dtype type, stream_handle stream) {
  if (first == end || (op == KERNEL_PROBE_WEIGHTS && type == HALAY_F32)) return HALAY_OK;
  kernel_args args = block_args(optimizer, op, first, end);
  args.tensor_type = args.source_type = args.destination_type = type;
  args.source_count = !optimizer->work.is_summed;
  args.forgets_sum = true;
  if (optimizer->work.on_gpu && optimizes(op)) args.abort_flag = optimizer->work.on_gpu->abort_flag;
  args.measures = op_measures(optimizer, op);
  args.may_finish = op == KERNEL_LAMB_MOMENTS && !optimizer->work.measures;
  return launch_on(optimizer, &args, stream);
}

halay_status launch_on_held(const halay_optimizer *optimizer, kernel_op op, stream_handle stream) {
  const workspace *work = &optimizer->work;
  for (int type = 0; work->on_gpu && type < TRAINED_TYPES; type++)
    TRY(launch_on_run(optimizer, op, work->on_gpu->held_cuts[type],
                      work->on_gpu->held_cuts[type + 1], (halay_dtype)type, stream));
  for (size_t i = 0; !work->on_gpu && i < work->plan.bucket_count; i++) {
    const plan_bucket *bucket = &work->plan.buckets[i];
    size_t first = bucket->block_cuts[optimizer->context->topology->rank];
    size_t end = bucket->block_cuts[optimizer->context->topology->rank + 1];
    if (holds_all_state(optimizer)) {
      first = work->plan.sections[bucket->section].first_block;
      end = work->plan.sections[bucket->section].end_block;
      if (bucket->block_cuts[0] != first) continue;
    }
    TRY(launch_on_run(optimizer, op, first, end, section_at(optimizer, bucket->section)->dtype,
                      stream));
  }
  return HALAY_OK;
}
