/* A window is memory that a host's ranks share, with an equal, zeroed part for each rank. */
#pragma once

#include "collectives/transport/host/transport.h"

typedef struct window window;

/* Collective. Gives this rank's part. If memory is short, all ranks get HALAY_ERROR_RESOURCE. */
halay_status window_create(communicator *comm, size_t bytes_each, region *result);
/* Local. Serves as a transport's `release`, and ignores a region that has no window. */
void window_release(host_transport *transport, region *memory);

/* Local. Hands the mapping to the caller, so that the parts stay valid until the caller gives
 * it to pages_unmap. */
void window_give_mapping(window *self, void **mapping, size_t *bytes);

/* A part is aligned to a page. */
char *window_part(const window *self, int rank);
