#include "runtime/step/checks/replica_check.h"

#include "core/containers/hash.h"
#include "runtime/memory.h"
#include "runtime/model/params.h"
#include "runtime/sharding/state.h"
#include "runtime/step/launch.h"

#include <inttypes.h>

static void describe_replica(const void *argument, mismatch_details *out) {
  const halay_optimizer *optimizer = argument;
  for (size_t i = 0; i < optimizer->model.trained.count; i++) {
    const halay_param *param = trained_at(optimizer, i);
    details_add(out, "weights of '%s' with hash %016" PRIx64, param->name,
                memory_hash(optimizer, param->data, param_bytes(param)));
    details_add(out, "%" PRId64 " update(s) of '%s'", param->updates.count, param->name);
    state_describe_written(param, out);
  }
}

halay_status replica_check_all(halay_optimizer *optimizer) {
  TRY(memory_await_weights(optimizer));
  return optimizer_check_call(
      optimizer,
      (call_check){.call = this_thread()->call,
                   .describe = describe_replica,
                   .argument = optimizer,
                   .advice = "call halay_optimizer_broadcast, or add the broadcast callback"});
}

/* The device sums the written weights, a run of neighbouring tensors at a time. */
static halay_status checksum_written_weights(halay_optimizer *optimizer, uint32_t *checksum) {
  const plan *planned = &optimizer->layout.plan;
  uint32_t *on_device = &optimizer->work.device.tables->scalars->checksum;
  TRY(memory_await_weights(optimizer));
  TRY(allocator_of(optimizer)->zero(allocator_of(optimizer), on_device, sizeof *on_device,
                                    optimizer->stream));
  size_t first = 0;
  size_t end = 0;
  for (size_t i = 0; i < optimizer->model.trained.count; i++) {
    if (!optimizer->layout.is_all_written && !trained_at(optimizer, i)->layout.is_written) continue;
    if (planned->tensors[i].first_block != end) {
      TRY(launch_across_types(optimizer, KERNEL_CHECKSUM, first, end, optimizer->stream));
      first = end = planned->tensors[i].first_block;
    }
    end += planned->tensors[i].block_count;
  }
  TRY(launch_across_types(optimizer, KERNEL_CHECKSUM, first, end, optimizer->stream));
  return memory_read(optimizer, checksum, on_device, sizeof *checksum);
}

static halay_status checksum_written(halay_optimizer *optimizer, uint32_t *checksum) {
  TRY(checksum_written_weights(optimizer, checksum));
  uint64_t hash = *checksum;
  for (size_t i = 0; i < optimizer->model.trained.count; i++) {
    const halay_param *param = trained_at(optimizer, i);
    hash = hash_bytes(&param->updates.count, sizeof param->updates.count, hash);
    for (size_t slot = 0; slot < STATE_SLOTS; slot++)
      if (param->layout.written_state[slot])
        hash = hash_bytes(param->layout.written_state[slot], param->length * sizeof(float),
                          hash + slot);
  }
  *checksum = (uint32_t)hash;
  return HALAY_OK;
}

halay_status replica_check_written(halay_optimizer *optimizer) {
  if (optimizer->context->topology->size > 1) {
    uint32_t checksum = 0;
    TRY(checksum_written(optimizer, &checksum));
    TRY(optimizer_check_call(optimizer,
                             (call_check){.call = this_thread()->call, .checksum = checksum}));
    /* Checksums also differ if ranks hold the same weights but marked different tensors. */
    if (!call_checksums_match(optimizer->context->comm)) TRY(replica_check_all(optimizer));
  }
  for (size_t i = 0; i < optimizer->model.trained.count; i++)
    TRY(state_accept_written(trained_at(optimizer, i)));
  state_mark_all(optimizer, false);
  return state_refresh_masters(optimizer);
}

/* ---- The periodic checksum. */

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
  for (size_t block = first; block < end && !has_state_copies(optimizer); block++) {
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
