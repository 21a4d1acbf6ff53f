/* A section is the memory of the parameters of one algorithm and type that one commit added.
 * Parameters that Halay allocates and those that it adopts are in separate sections. */
#pragma once

#include "runtime/context.h"
#include "runtime/sharding/plan.h"

#include <halay/param.h>

enum { MAX_ACCUMULATORS = 64, TRAINED_TYPES = HALAY_BF16 + 1 };

typedef struct section {
  const allocator *device;
  host_transport *transport;       /* NULL on a GPU */
  host_transport *local_transport; /* over local_comm, if this rank allgathers weights there */
  const algorithm_descriptor *algorithm;
  halay_dtype dtype;
  size_t flat_length, bucket_length;

  /* `memory` has the weights and then the gradients. An adopted section has no such memory, so its
   * tensors are copied through staging. Borrowed gradients are staged in any section. */
  bool is_adopted, borrows_gradients;
  bool may_stage, needs_fixed_order, needs_scratch;
  region memory;
  halay_hold *hold; /* NULL, or what will free the memory */
  size_t grad_offset;

  /* All float32. A slot that the section does not have is NULL. */
  void *state[STATE_SLOTS];
  void *scratch;      /* for sums that cannot overwrite the gradients; as long as a slot */
  size_t state_bytes; /* of each slot */
  void *accumulators[MAX_ACCUMULATORS];
} section;

/* Collective. `fields` has the algorithm, the type, the lengths and the flags; a bucket length of 0
 * means the default. On the CPU this allocates the weights and gradients, since the transport that
 * has room for them decides the buckets' length. On a GPU they wait for the plan's padding. */
halay_status section_create(halay_context *context, section fields, halay_dtype wire_type,
                            section **result);
/* Collective over all ranks. Chooses local_transport. */
halay_status section_choose_local_transport(section *self, halay_context *context);
/* Collective. Takes a section. */
void section_free(void *item);

/* Local. Allocates the state, and whatever section_create left out. */
halay_status section_allocate(section *self, const plan_section *planned);

/* Where a function takes an algorithm to choose sections by, this chooses them all. */
#define ALL_ALGORITHMS NULL

static inline bool algorithm_matches(const algorithm_descriptor *own,
                                     const algorithm_descriptor *wanted) {
  return wanted == ALL_ALGORITHMS || own == wanted;
}

static inline bool stages_gradients(const section *self) {
  return self->is_adopted || self->borrows_gradients;
}

static inline size_t accumulator_bytes(const section *self) {
  return self->flat_length * sizeof(float);
}
