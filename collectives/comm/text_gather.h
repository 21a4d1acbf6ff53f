/* Gathers one string from each rank to rank 0, without blocking and outside the engine's order. The
 * ranks may come to it at any time, and from any thread that MPI allows. */
#ifndef HALAY_COLLECTIVES_COMM_TEXT_GATHER_H
#define HALAY_COLLECTIVES_COMM_TEXT_GATHER_H

#include "collectives/comm/communicator.h"

typedef struct text_gather text_gather;

/* Local. Gathers that are under way at the same time need different channels. */
halay_status text_gather_create(communicator *comm, uint32_t channel, text_gather **result);
/* Goes as far as it can without waiting. `own` is the same on every call, and outlives the gather.
 * A failure breaks the set. */
halay_status text_gather_advance(text_gather *self, const char *own, bool *is_done);
/* On rank 0, once the gather is done. */
const char *text_gather_from(const text_gather *self, int rank);
/* NULL is ignored. */
void text_gather_free(text_gather *self);

#endif
