#include "runtime/checkpoint/snapshots/stash.h"

#include "runtime/checkpoint/checkpoints.h"
#include "runtime/memory.h"
#include "runtime/sharding/state.h"
#include "runtime/step/checks/non_finite.h"
#include "runtime/step/checks/replica_check.h"
#include "runtime/step/step.h"

#include <stdlib.h>

struct state_stash {
  int64_t steps_taken, steps_applied;
  size_t tensors, sections; /* as they were then; a later commit appends to both */
  size_t bytes;
  char *data; /* each tensor's update count, and then each section's slots */
};

void stash_free(state_stash *self) {
  if (self) host_allocator.release(&host_allocator, self->data, self->bytes);
  free(self);
}

static halay_status make_room(halay_optimizer *optimizer) {
  size_t bytes = optimizer->model.trained.count * sizeof(int64_t);
  for (size_t i = 0; i < optimizer->layout.sections.count; i++)
    for (size_t slot = 0; slot < STATE_SLOTS; slot++)
      if (section_at(optimizer, i)->state[slot]) bytes += section_at(optimizer, i)->state_bytes;
  if (!optimizer->stash) optimizer->stash = calloc(1, sizeof *optimizer->stash);
  state_stash *self = optimizer->stash;
  if (!self) return OUT_OF_MEMORY("a copy of the state");
  if (self->data && self->bytes == bytes) return HALAY_OK;
  void *data = NULL;
  TRY(host_allocator.allocate(&host_allocator, bytes, "a copy of the state", &data));
  /* The earlier copy stays valid, in case another rank has no room. */
  if (self->data) memcpy(data, self->data, self->bytes);
  host_allocator.release(&host_allocator, self->data, self->bytes);
  self->data = data;
  self->bytes = bytes;
  return HALAY_OK;
}

static halay_status stash(halay_optimizer *optimizer, const char *call) {
  communicator *comm = optimizer->context->comm;
  halay_status status = checkpoints_check_between_batches(optimizer, call);
  if (status == HALAY_OK) status = make_room(optimizer);
  TRY(optimizer_check_call(optimizer,
                           (call_check){.call = call,
                                        .status = status,
                                        .flags = optimizer->layout.needs_replica_check}));
  bool was_written = false;
  for (int rank = 0; rank < optimizer->context->topology->size; rank++)
    was_written |= call_headers(comm)[rank].flags != 0;
  TRY(non_finite_check(optimizer));
  if (was_written) TRY(replica_check_written(optimizer));
  state_stash *self = optimizer->stash;
  *self = (state_stash){optimizer->steps.taken,
                        optimizer->steps.applied,
                        optimizer->model.trained.count,
                        optimizer->layout.sections.count,
                        self->bytes,
                        self->data};
  int64_t *counts = (int64_t *)self->data;
  for (size_t i = 0; i < self->tensors; i++) counts[i] = trained_at(optimizer, i)->updates.count;
  char *to = (char *)(counts + self->tensors);
  for (size_t i = 0; i < self->sections; i++) {
    const section *part = section_at(optimizer, i);
    for (size_t slot = 0; slot < STATE_SLOTS; slot++) {
      if (!part->state[slot]) continue;
      TRY(memory_read(optimizer, to, part->state[slot], part->state_bytes));
      to += part->state_bytes;
    }
  }
  return HALAY_OK;
}

halay_status halay_optimizer_stash_state(halay_optimizer *optimizer) {
  REQUIRE(optimizer);
  RETURN_AS_EXCLUSIVE_CALL(optimizer->context, stash(optimizer, __func__));
}

static halay_status restore(halay_optimizer *optimizer, const char *call) {
  const state_stash *self = optimizer->stash;
  halay_status status = self && self->data
                            ? checkpoints_check_between_batches(optimizer, call)
                            : FAIL(HALAY_ERROR_ORDER, "%s: no state has been stashed", call);
  TRY(optimizer_check_call(optimizer, (call_check){.call = call, .status = status}));
  TRY(non_finite_forget(optimizer));
  const int64_t *counts = (const int64_t *)self->data;
  for (size_t i = 0; i < optimizer->model.trained.count; i++) {
    set_update_count(trained_at(optimizer, i), i < self->tensors ? counts[i] : 0);
    for (size_t slot = 0; slot < STATE_SLOTS; slot++)
      state_drop_written(trained_at(optimizer, i), slot);
  }
  const char *from = (const char *)(counts + self->tensors);
  for (size_t i = 0; i < optimizer->layout.sections.count; i++) {
    const section *part = section_at(optimizer, i);
    for (size_t slot = 0; slot < STATE_SLOTS; slot++) {
      void *state = part->state[slot];
      if (state && i >= self->sections)
        TRY(part->device->zero(part->device, state, part->state_bytes, optimizer->stream));
      if (!state || i >= self->sections) continue;
      TRY(memory_write(optimizer, state, from, part->state_bytes));
      from += part->state_bytes;
    }
  }
  /* The next step then brings the master weights in line with whatever weights it finds. */
  state_mark_all(optimizer, true);
  step_resume_from(optimizer, self->steps_taken, self->steps_applied);
  return HALAY_OK;
}

halay_status halay_optimizer_restore_state(halay_optimizer *optimizer) {
  REQUIRE(optimizer);
  RETURN_AS_EXCLUSIVE_CALL(optimizer->context, restore(optimizer, __func__));
}
