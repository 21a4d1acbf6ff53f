#include "runtime/section.h"

#include "collectives/agreement.h"
#include "core/util.h"

#include <stdlib.h>

/* Large enough for NCCL to near its full bandwidth, and two of them stay under 64 MiB. On many
 * ranks a shard must not get so short that latency and padding count. */
#define GPU_BUCKET_BYTES (24 * MIB)
#define MIN_GPU_SHARD_BYTES (128 * KIB)

static halay_status choose_transport(section *self, transports *available) {
  TRY(transports_place(available, 2 * self->flat_bytes, self->is_adopted ? NULL : &self->memory,
                       &self->transport));
  self->bucket_bytes =
      self->is_adopted ? self->transport->staging_bytes : self->transport->bucket_bytes;
  return HALAY_OK;
}

halay_status section_create(halay_context *context, size_t flat_bytes, bool is_adopted,
                            size_t bucket_limit, section **result) {
  section *made = malloc(sizeof *made);
  if (!made) return agree_on_outcome(context->set, OUT_OF_MEMORY("a section"));
  *made = (section){.device = context->backend->device,
                    .flat_bytes = flat_bytes,
                    .bucket_bytes = max_size(GPU_BUCKET_BYTES,
                                             (size_t)context->layout->size * MIN_GPU_SHARD_BYTES),
                    .is_adopted = is_adopted};
  halay_status status = agree_on_outcome(context->set, HALAY_OK);
  if (status == HALAY_OK && !context->gpu)
    status = choose_transport(made, context_transports(context));
  if (status != HALAY_OK) {
    free(made);
    return status;
  }
  if (bucket_limit > 0 && bucket_limit < made->bucket_bytes) made->bucket_bytes = bucket_limit;
  *result = made;
  return HALAY_OK;
}

halay_status section_allocate(section *self, const plan_section *planned, size_t state_slots) {
  const device *where = self->device;
  self->flat_bytes = self->grad_offset = planned->flat_length * sizeof(float);
  if (!self->transport && !self->is_adopted) {
    self->memory.bytes = 2 * self->flat_bytes;
    TRY(where->allocate(where, self->memory.bytes, "weights and gradients",
                        (void **)&self->memory.memory));
  }
  self->state_bytes = planned->state_length * sizeof(float);
  for (size_t slot = 0; slot < state_slots; slot++)
    TRY(where->allocate(where, self->state_bytes, "optimizer state", &self->state[slot]));
  if (!self->transport || !self->transport->reserve) return HALAY_OK;
  return self->transport->reserve(self->transport, planned->largest_shard_bytes);
}

void section_free(void *item) {
  section *self = item;
  const device *where = self->device;
  if (self->transport)
    self->transport->release(self->transport, &self->memory);
  else
    where->release(where, self->memory.memory, self->memory.bytes);
  for (size_t slot = 0; slot < STATE_SLOTS; slot++)
    where->release(where, self->state[slot], self->state_bytes);
  for (size_t level = 0; level < ACCUMULATOR_LEVELS; level++)
    where->release(where, self->accumulators[level], self->flat_bytes);
  free(self);
}
