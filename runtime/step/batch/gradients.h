/* Prepares this rank's gradients for a step: missing ones become zero, and accumulated
 * micro-batches are added. */
#pragma once

#include "runtime/optimizer.h"

/* Marks in work.is_active the tensors that have a gradient on this rank. Returns whether all do. */
bool gradients_mark_present(halay_optimizer *optimizer);

/* Returns the float32 accumulator that holds a 16-bit section's completed gradients, by flat index.
 * Returns NULL if they are in the tensors' own memory. */
void *gradients_accumulated(const halay_optimizer *optimizer, const section *part);
/* The type that a section's gradients travel as; `as_float32` if some rank has accumulated. */
halay_dtype gradients_wire_type(const halay_optimizer *optimizer, const section *part,
                                bool as_float32);
/* The type that sums of gradients travel as, be they one host's or all ranks'. */
halay_dtype gradients_sum_type(const halay_optimizer *optimizer, halay_dtype wire_type);
/* On a single rank, this moves accumulated 16-bit gradients to where the update reads a sum. */
halay_status gradients_store_local_sum(halay_optimizer *optimizer);

/* Completes the gradients of some blocks of one section, so that they are ready to be reduced. A
 * missing gradient is zeroed only if `wanted` is NULL or is true for its tensor. */
halay_status gradients_complete(halay_optimizer *optimizer, size_t section_index,
                                size_t first_block, size_t end_block, const uint8_t *wanted);

/* ---- The steps of halay_accumulate, on all sections. partial_sums.c uses them too. */

halay_status accumulators_allocate(halay_optimizer *optimizer, int count);
/* Gives each tensor that work.is_active marks a place in the accumulators, and then makes that
 * table and the kernels select all tensors that have one. The next two calls need this first. */
halay_status accumulators_include_active(halay_optimizer *optimizer);
/* Adds the gradients as the next micro-batch, and zeroes them. */
halay_status accumulators_take_gradients(halay_optimizer *optimizer);
halay_status accumulators_add(halay_optimizer *optimizer, int from, int to);
