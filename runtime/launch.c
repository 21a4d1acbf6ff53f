#include "runtime/launch.h"

#include "runtime/gpu/workspace.h"

const kernel_tables *device_tables(const halay_optimizer *optimizer) {
  const workspace *work = &optimizer->work;
  return work->on_gpu ? &work->on_gpu->tables : &work->tables;
}

halay_status upload_step_tables(const halay_optimizer *optimizer, stream_handle stream) {
  const workspace *work = &optimizer->work;
  return gpu_upload(optimizer->context->gpu, work->on_gpu->tables.scalars, work->tables.scalars,
                    step_tables_bytes(work->tables.tensor_count, work->rule_count), stream);
}

halay_status upload_updates(const halay_optimizer *optimizer) {
  const workspace *work = &optimizer->work;
  if (!work->on_gpu) return HALAY_OK;
  return gpu_upload(optimizer->context->gpu, work->on_gpu->tables.updates, work->tables.updates,
                    work->tables.tensor_count * sizeof(kernel_update), optimizer->stream);
}

kernel_job blocks_job(const halay_optimizer *optimizer, kernel_op op, size_t first, size_t end) {
  static const void *const own_gradient[] = {NULL};
  return (kernel_job){.op = op,
                      .tables = device_tables(optimizer),
                      .first_block = first,
                      .end_block = end,
                      .tensor_type = HALAY_F32,
                      .source_type = HALAY_F32,
                      .destination_type = HALAY_F32,
                      .sources = own_gradient,
                      .source_count = 1};
}

kernel_job decision_job(const halay_optimizer *optimizer, kernel_op op) {
  return (kernel_job){
      .op = op, .tables = device_tables(optimizer), .max_grad_norm = max_grad_norm(optimizer)};
}

kernel_op first_update_op(const halay_optimizer *optimizer) {
  if (is_sgd(optimizer->algorithm)) return KERNEL_SGD;
  return optimizer->algorithm == LAMB ? KERNEL_LAMB_MOMENTS : KERNEL_ADAMW;
}

halay_status launch_on(const halay_optimizer *optimizer, const kernel_job *job,
                       stream_handle stream) {
  backend *runner = optimizer->context->backend;
  return runner->launch(runner, job, stream);
}

halay_status launch(const halay_optimizer *optimizer, const kernel_job *job) {
  return launch_on(optimizer, job, optimizer->stream);
}

halay_status launch_everywhere(const halay_optimizer *optimizer, kernel_op op) {
  kernel_job job = blocks_job(optimizer, op, 0, optimizer->work.plan.block_count);
  job.may_finish = op == KERNEL_LAMB_MOMENTS;
  return launch(optimizer, &job);
}
