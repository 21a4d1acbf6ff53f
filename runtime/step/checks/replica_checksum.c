#include "runtime/step/checks/replica_checksum.h"

#include "runtime/memory.h"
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
      optimizer->steps.applied % STEPS_BETWEEN != 0)
    return HALAY_OK;
  size_t slice = (size_t)(optimizer->steps.applied / STEPS_BETWEEN % SLICES);
  size_t first = optimizer->layout.plan.block_count * slice / SLICES;
  size_t end = optimizer->layout.plan.block_count * (slice + 1) / SLICES;
  for (size_t block = first; block < end && !optimizer->layout.replicated; block++) {
    if (!work->is_active[optimizer->layout.plan.blocks[block].tensor]) continue;
    TRY(add_run(optimizer, first, block, stream));
    first = block + 1;
  }
  return add_run(optimizer, first, end, stream);
}

halay_status replica_checksum_collect(const halay_optimizer *optimizer, uint32_t *checksum) {
  const workspace *work = &optimizer->work;
  if (work->has_checksum) TRY(memory_await_copy(optimizer, work->device.checksum_copied));
  *checksum = work->has_checksum ? *work->device.checksum : 0;
  return HALAY_OK;
}
