#include "runtime/step/checks/equal_gradients.h"

#include "runtime/memory.h"
#include "runtime/sharding/borrowed.h"
#include "runtime/step/launch.h"

static halay_status checksum_gradients(halay_optimizer *optimizer, uint32_t *checksum) {
  uint32_t *on_device = &optimizer->work.device.tables->scalars->checksum;
  TRY(borrowed_update_table(optimizer, 0, optimizer->model.trained.count));
  TRY(allocator_of(optimizer)->zero(allocator_of(optimizer), on_device, sizeof *on_device,
                                    optimizer->stream));
  TRY(launch_across_types(optimizer, KERNEL_CHECKSUM_GRADIENTS, 0,
                          optimizer->layout.plan.block_count, optimizer->stream));
  return memory_read(optimizer, checksum, on_device, sizeof *checksum);
}

halay_status equal_gradients_check(halay_optimizer *optimizer, bool *are_equal) {
  call_check mine = {.call = this_thread()->call};
  mine.status = checksum_gradients(optimizer, &mine.checksum);
  TRY(optimizer_check_call(optimizer, mine));
  *are_equal = call_checksums_match(optimizer->context->comm);
  return HALAY_OK;
}
