/* This rank's gradients on their way into a step: missing, accumulated or ready. */
#ifndef HALAY_RUNTIME_STEP_BATCH_GRADIENTS_H
#define HALAY_RUNTIME_STEP_BATCH_GRADIENTS_H

#include "runtime/optimizer.h"

/* Sets work.is_active to this rank's own answer. Returns whether every tensor has a gradient. */
bool gradients_mark_present(halay_optimizer *optimizer);

/* Where a section's completed gradients are, in float32, by flat index; NULL for their own memory.
 */
void *gradients_accumulated(const halay_optimizer *optimizer, const section *part);
/* What they travel as. */
halay_dtype gradients_wire_type(const halay_optimizer *optimizer, const section *part,
                                bool as_float32);
/* For a rank with nobody to sum with: puts them where the update reads them. */
halay_status gradients_store_local_sum(halay_optimizer *optimizer);

/* Puts together this rank's whole contribution to some blocks of one section. `wanted`
 * says for each tensor whether that matters; NULL stands for all. */
halay_status gradients_complete(halay_optimizer *optimizer, size_t section_index,
                                size_t first_block, size_t end_block, const uint8_t *wanted);

#endif
