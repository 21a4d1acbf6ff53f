#include "runtime/step/checks/replica_checksum.h"

#include "runtime/step/gpu/workspace.h"
#include "runtime/step/launch.h"

enum { STEPS_BETWEEN = 16, SLICES = 16 };

static halay_status add_run(halay_optimizer *optimizer, size_t first, size_t end,
                            stream_handle stream) {
  if (first == end) return HALAY_OK;
  optimizer->work.has_checksum = true;
  return launch_across_types(optimizer, KERNEL_CHECKSUM, first, end, stream);
}

halay_status replica_checksum_launch(halay_optimizer *optimizer, stream_handle stream) {
  const halay_context *context = optimizer->context;
  const workspace *work = &optimizer->work;
  if (!context->settings.checks_replicas || context->topology->size == 1 ||
      optimizer->steps % STEPS_BETWEEN != 0)
    return HALAY_OK;
  size_t slice = (size_t)(optimizer->steps / STEPS_BETWEEN % SLICES);
  size_t first = work->plan.block_count * slice / SLICES;
  size_t end = work->plan.block_count * (slice + 1) / SLICES;
  for (size_t block = first; block < end && !optimizer->replicated; block++) {
    if (!work->is_active[work->plan.blocks[block].tensor]) continue;
    TRY(add_run(optimizer, first, block, stream));
    first = block + 1;
  }
  TRY(add_run(optimizer, first, end, stream));
  if (!work->has_checksum || !work->on_gpu) return HALAY_OK;
  const gpu_device *device = context->gpu->device;
  TRY(device->copy(device, &work->on_gpu->pinned->checksum, &work->on_gpu->tables.scalars->checksum,
                   sizeof(uint32_t), stream));
  return device->record(device, work->on_gpu->checksum_copied, stream);
}

halay_status replica_checksum_collect(halay_optimizer *optimizer, uint32_t *checksum) {
  workspace *work = &optimizer->work;
  *checksum = 0;
  if (!work->has_checksum) return HALAY_OK;
  if (work->on_gpu) TRY(gpu_await(optimizer->context->gpu, work->on_gpu->checksum_copied));
  *checksum = work->on_gpu ? work->on_gpu->pinned->checksum : work->tables.scalars->checksum;
  return HALAY_OK;
}
