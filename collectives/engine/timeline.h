/* Every rank's operations as Chrome trace events, on rank 0's clock. Each rank keeps its own in
 * memory, so recording costs no message and no write. */
#ifndef HALAY_COLLECTIVES_ENGINE_TIMELINE_H
#define HALAY_COLLECTIVES_ENGINE_TIMELINE_H

#include "collectives/comm/communicator.h"
#include "core/containers/buffer.h"

#include <stdatomic.h>
#include <stdio.h>

typedef struct timeline {
  _Atomic bool is_on;
  int rank;
  char path[VALUE_BYTES];
  FILE *file;    /* rank 0's */
  double origin; /* the start, on this rank's clock */
  buffer events;
  size_t event_count, dropped;
} timeline;

/* Both are collective. Only rank 0's path counts; if it is empty, nothing starts. */
halay_status timeline_start(timeline *self, communicator *comm, const char *path);
halay_status timeline_stop(timeline *self, communicator *comm, const logger *log);
void timeline_free(timeline *self);

/* From an operation's submission until it first runs. Waits may overlap each other. */
void timeline_add_wait(timeline *self, const char *name, double began_at, double ended_at);
/* One batch's share of an operation. Viewers need a rank's runs to nest, so all operations of a
 * batch get the same times, and a group gets a run for each batch that it has a part in. */
void timeline_add_run(timeline *self, int kind, const char *name, double began_at, double ended_at);

/* After a fault, each rank writes its own events beside the path. */
void timeline_salvage(timeline *self, const logger *log);

#endif
