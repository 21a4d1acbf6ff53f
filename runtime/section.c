#include "runtime/section.h"

#include "collectives/agreement.h"

#include <stdlib.h>

halay_status section_create(transports *available, const device *where, size_t flat_bytes,
                            bool is_adopted, size_t bucket_limit, section **result) {
  section *made = malloc(sizeof *made);
  if (!made) return agree_on_outcome(available->set, OUT_OF_MEMORY("a section"));
  *made = (section){.device = where,
                    .flat_bytes = flat_bytes,
                    .is_adopted = is_adopted,
                    .grad_offset = flat_bytes};
  halay_status status = agree_on_outcome(available->set, HALAY_OK);
  if (status == HALAY_OK)
    status = transports_place(available, made->grad_offset + flat_bytes,
                              is_adopted ? NULL : &made->memory, &made->transport);
  if (status != HALAY_OK) {
    free(made);
    return status;
  }
  made->bucket_bytes = is_adopted ? made->transport->staging_bytes : made->transport->bucket_bytes;
  if (bucket_limit > 0 && bucket_limit < made->bucket_bytes) made->bucket_bytes = bucket_limit;
  *result = made;
  return HALAY_OK;
}

halay_status section_allocate_state(section *self, size_t slots, size_t length) {
  self->state_bytes = length * sizeof(float);
  for (size_t slot = 0; slot < slots; slot++)
    TRY(self->device->allocate(self->state_bytes, "optimizer state", &self->state[slot]));
  return HALAY_OK;
}

void section_free(void *item) {
  section *self = item;
  self->transport->release(self->transport, &self->memory);
  for (size_t slot = 0; slot < STATE_SLOTS; slot++)
    self->device->release(self->state[slot], self->state_bytes);
  for (size_t level = 0; level < ACCUMULATOR_LEVELS; level++)
    self->device->release(self->accumulators[level], self->flat_bytes);
  free(self);
}
