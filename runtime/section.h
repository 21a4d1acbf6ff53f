/* The memory of the parameters that one commit added. Those in Halay's memory form one section, and
 * adopted ones another. */
#ifndef HALAY_RUNTIME_SECTION_H
#define HALAY_RUNTIME_SECTION_H

#include "runtime/context.h"
#include "runtime/plan.h"

enum { STATE_SLOTS = 2, ACCUMULATOR_LEVELS = 64 };

typedef struct section {
  const device *device;
  transport *transport; /* NULL on a GPU */
  size_t flat_bytes;
  size_t bucket_bytes;

  /* Weights, then gradients. An adopted section has none, and is copied through staging. */
  bool is_adopted;
  region memory;
  size_t grad_offset;

  void *state[STATE_SLOTS];
  size_t state_bytes; /* of each slot */
  void *accumulators[ACCUMULATOR_LEVELS];
} section;

/* Collective. `bucket_limit` is in bytes, and 0 for none. On the CPU the weights and gradients come
 * now, since where they fit decides the buckets; on a GPU they wait for the plan's padding. */
halay_status section_create(halay_context *context, size_t flat_bytes, bool is_adopted,
                            size_t bucket_limit, section **result);
/* Collective. Takes a section. */
void section_free(void *item);

/* Local. All the memory that is still missing. */
halay_status section_allocate(section *self, const plan_section *planned, size_t state_slots);

#endif
