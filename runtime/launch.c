#include "runtime/launch.h"

kernel_job section_job(const halay_optimizer *optimizer, size_t section_index, kernel_op op) {
  static const void *const own_gradient[] = {NULL};
  const section *part = section_at(optimizer, section_index);
  const plan_section *planned = &optimizer->work.plan.sections[section_index];
  return (kernel_job){.op = op,
                      .tables = &optimizer->work.tables,
                      .first_block = planned->first_block,
                      .end_block = planned->end_block,
                      .tensor_type = HALAY_F32,
                      .source_type = HALAY_F32,
                      .destination_type = HALAY_F32,
                      .sources = own_gradient,
                      .source_count = 1,
                      .m = part->state[0],
                      .v = part->state[1]};
}

halay_status launch(const halay_optimizer *optimizer, const kernel_job *job) {
  backend *runner = optimizer->context->backend;
  return runner->launch(runner, job, optimizer->stream);
}

halay_status launch_everywhere(const halay_optimizer *optimizer, kernel_op op) {
  for (size_t i = 0; i < optimizer->sections.count; i++) {
    kernel_job job = section_job(optimizer, i, op);
    job.may_finish = op == KERNEL_LAMB_MOMENTS;
    TRY(launch(optimizer, &job));
  }
  return HALAY_OK;
}
