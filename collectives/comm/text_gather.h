/* Gathers one string from each rank to rank 0, without blocking and outside the engine's order. The
 * ranks may start a gather at different times, and from any thread that MPI allows. */
#pragma once

#include "collectives/comm/communicator.h"

typedef struct text_gather text_gather;

/* Local. Gathers that are under way at the same time need different channels. */
halay_status text_gather_create(communicator *comm, uint32_t channel, text_gather **result);
/* Advances the gather without waiting. `own` must be the same on every call, and outlive the
 * gather. A failure breaks the communicator. */
halay_status text_gather_advance(text_gather *self, const char *own, bool *is_done);
/* Only rank 0 may call this, once the gather is done. */
const char *text_gather_from(const text_gather *self, int rank);
/* NULL is ignored. */
void text_gather_free(text_gather *self);
