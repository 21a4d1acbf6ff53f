#include "runtime/step/launch.h"

#include "core/util.h"
#include "kernels/ops.h"
#include "runtime/memory.h"

#include <math.h>

halay_status allgather_block_table(const halay_optimizer *optimizer, void *table,
                                   size_t entry_bytes) {
  const plan *planned = &optimizer->layout.plan;
  communicator *comm = holders_comm(optimizer);
  size_t *cuts = optimizer->work.cuts;
  for (int rank = 0; rank <= comm->topology.size; rank++)
    cuts[rank] = planned->norm_cuts[first_shard_of(rank, comm->topology.size, planned->ranks)] /
                 sizeof(kernel_norms) * entry_bytes;
  return comm_allgather_ragged(comm, table, cuts);
}

halay_status download_norms(const halay_optimizer *optimizer) {
  const workspace *work = &optimizer->work;
  return memory_read(optimizer, work->tables.norms, work->device.tables->norms,
                     norm_count(&optimizer->layout.plan) * sizeof(kernel_norms));
}

kernel_args block_args(const halay_optimizer *optimizer, kernel_op op, size_t first, size_t end) {
  static const void *const own_gradient[] = {NULL};
  const plan *planned = &optimizer->layout.plan;
  halay_dtype type = first < planned->block_count
                         ? trained_at(optimizer, planned->blocks[first].tensor)->dtype
                         : HALAY_F32;
  return (kernel_args){.op = op,
                       .tables = optimizer->work.device.tables,
                       .first_block = first,
                       .end_block = end,
                       .tensor_type = type,
                       .source_type = type,
                       .destination_type = type,
                       .sources = own_gradient,
                       .source_count = 1};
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
  for (size_t i = 0; i < optimizer->layout.sections.count && first < end; i++) {
    size_t stop = min_size(optimizer->layout.plan.sections[i].end_block, end);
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

bool op_takes_statistics(const halay_optimizer *optimizer, kernel_op op) {
  return optimizer->batch.agreed.wants_statistics &&
         (needs_norm_pass(optimizer) ? op == KERNEL_SUM_NORM : is_optimizer(op));
}

halay_status launch_locally(const halay_optimizer *optimizer, kernel_op op, size_t first,
                            size_t end, halay_dtype type, stream_handle stream) {
  if (first == end || (op == KERNEL_REFRESH_MASTERS && type == HALAY_F32)) return HALAY_OK;
  kernel_args args = block_args(optimizer, op, first, end);
  args.tensor_type = args.source_type = args.destination_type = type;
  args.source_count = !optimizer->work.is_summed;
  args.discards_sum = true;
  if (optimizes(op)) args.abort_flag = optimizer->work.device.abort_flag;
  args.wants_statistics = op_takes_statistics(optimizer, op);
  args.may_fuse_apply = has_trust_ratios(op) && !optimizer->batch.agreed.wants_statistics;
  return launch_on(optimizer, &args, stream);
}

halay_status launch_norm_phase(const halay_optimizer *optimizer, kernel_op op,
                               stream_handle stream) {
  clip_limits limits = {max_grad_norm(optimizer) > 0 ? max_grad_norm(optimizer) : INFINITY,
                        skip_grad_norm(optimizer), clip_may_skip(optimizer)};
  kernel_args args = {.op = op, .tables = optimizer->work.device.tables, .limits = limits};
  return launch_on(optimizer, &args, stream);
}
