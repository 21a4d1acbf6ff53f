/* A context's transports, and the choice between them. */
#ifndef HALAY_COLLECTIVES_TRANSPORTS_H
#define HALAY_COLLECTIVES_TRANSPORTS_H

#include "collectives/transport.h"

typedef struct transports {
  process_set *set;
  const settings *settings;
  transport *messages;
  transport *shared_memory; /* made on first use */
  _Atomic bool prefers_shared_memory;
} transports;

halay_status transports_init(transports *self, process_set *set, const settings *chosen);
/* Collective. */
void transports_destroy(transports *self);

/* Collective. Picks a transport and allocates `memory`, unless NULL, from it; `stages` gives it
 * staging too. The first time that shared memory runs short, this warns and turns to messages for
 * good. */
halay_status transports_place(transports *self, size_t bytes, region *memory, bool stages,
                              transport **chosen);

const char *transports_name(const transports *self);
size_t transports_staging_bytes(const transports *self);

#endif
