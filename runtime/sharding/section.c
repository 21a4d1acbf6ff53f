#include "runtime/sharding/section.h"

#include "collectives/comm/call_check.h"
#include "core/device/dtype.h"

#include <stdlib.h>

static size_t tensor_bytes(const section *self) {
  return self->flat_length * dtype_bytes(self->dtype);
}

static size_t memory_bytes(const section *self) {
  return (self->borrows_gradients ? 1 : 2) * tensor_bytes(self);
}

halay_status section_create(halay_context *context, section fields, halay_dtype wire_type,
                            section **result) {
  section *made = malloc(sizeof *made);
  if (!made) return share_status(context->comm, OUT_OF_MEMORY("a section"));
  *made = fields;
  made->device = context->backend->device;
  halay_status status = share_status(context->comm, HALAY_OK);
  if (status == HALAY_OK && !context->gpu)
    status =
        transports_place(context_transports(context),
                         (placement){memory_bytes(made), made->is_adopted ? NULL : &made->memory,
                                     made->may_stage, made->needs_fixed_order},
                         &made->transport);
  if (status != HALAY_OK) {
    free(made);
    return status;
  }
  /* On the CPU a bucket must fit the transport even if it has to travel as float32. */
  size_t usual = made->transport ? made->transport->bucket_bytes / sizeof(float)
                                 : plan_gpu_bucket_length(made->flat_length, dtype_bytes(wire_type),
                                                          context->topology->size);
  if (made->bucket_length == 0 || (made->transport && made->bucket_length > usual))
    made->bucket_length = usual;
  *result = made;
  return HALAY_OK;
}

halay_status section_choose_local_transport(section *self, halay_context *context) {
  if (context->gpu) return HALAY_OK;
  transports *local = &context->local.transports;
  halay_status status = HALAY_OK;
  /* Weights in private memory can reach the other ranks only in messages. */
  if (!self->is_adopted && !self->memory.window)
    self->local_transport = local->messages;
  else if (context->topology->local_size > 1)
    status =
        transports_place(local, (placement){.stages = self->is_adopted}, &self->local_transport);
  return share_status(context->comm, status);
}

halay_status section_allocate(section *self, const plan_section *planned) {
  const allocator *where = self->device;
  self->flat_length = planned->flat_length;
  self->grad_offset = tensor_bytes(self);
  if (!self->transport && !self->is_adopted) {
    self->memory.bytes = memory_bytes(self);
    TRY(where->allocate(where, self->memory.bytes, "weights and gradients",
                        (void **)&self->memory.memory));
  }
  self->state_bytes = planned->state_length * sizeof(float);
  for (size_t slot = 0; slot < SLOT_MASTER; slot++)
    if (self->algorithm->state_slots[slot])
      TRY(where->allocate(where, self->state_bytes, "optimizer state", &self->state[slot]));
  if (self->dtype != HALAY_F32)
    TRY(where->allocate(where, self->state_bytes, "master weights", &self->state[SLOT_MASTER]));
  if (self->needs_scratch)
    TRY(where->allocate(where, self->state_bytes, "summed gradients", &self->scratch));
  if (!self->transport || !self->transport->reserve) return HALAY_OK;
  return self->transport->reserve(self->transport, planned->longest_shard * sizeof(float));
}

void section_free(void *item) {
  section *self = item;
  const allocator *where = self->device;
  if (self->hold) self->memory.memory = NULL;
  if (self->transport)
    self->transport->release(self->transport, &self->memory);
  else
    where->release(where, self->memory.memory, self->memory.bytes);
  halay_hold_release(self->hold);
  for (size_t slot = 0; slot < STATE_SLOTS; slot++)
    where->release(where, self->state[slot], self->state_bytes);
  where->release(where, self->scratch, self->state_bytes);
  for (size_t level = 0; level < MAX_ACCUMULATORS; level++)
    where->release(where, self->accumulators[level], accumulator_bytes(self));
  free(self);
}
