/* This rank's gradients on their way into a step: missing, accumulated or ready. */
#ifndef HALAY_RUNTIME_GRADIENTS_H
#define HALAY_RUNTIME_GRADIENTS_H

#include "runtime/optimizer.h"

/* Sets work.is_active to this rank's own answer. Returns whether every tensor has a gradient. */
bool gradients_mark_present(halay_optimizer *optimizer);

/* Leaves this rank's whole contribution in the gradients of some blocks of one section. `wanted`
 * says for each tensor whether that matters; NULL stands for all. */
halay_status gradients_complete(halay_optimizer *optimizer, size_t section_index,
                                size_t first_block, size_t end_block, const uint8_t *wanted);
/* The same for every active tensor. */
halay_status gradients_complete_all(halay_optimizer *optimizer);

/* Forgets the micro-batches, the sample weight and which tensors are ready. */
void gradients_forget_batch(halay_optimizer *optimizer);
/* Fails in the middle of a batch. */
halay_status gradients_check_none_waiting(const halay_optimizer *optimizer, const char *call);

#endif
