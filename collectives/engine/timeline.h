/* Every rank's operations as Chrome trace events, on rank 0's clock. Each rank keeps its own in
 * memory, so recording costs no message and no write. */
#ifndef HALAY_COLLECTIVES_ENGINE_TIMELINE_H
#define HALAY_COLLECTIVES_ENGINE_TIMELINE_H

#include "collectives/process_set.h"
#include "core/buffer.h"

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
halay_status timeline_start(timeline *self, process_set *set, const char *path);
halay_status timeline_stop(timeline *self, process_set *set, const logger *log);
void timeline_free(timeline *self);

/* An operation that ends now. A time of 0 is unknown. */
void timeline_add(timeline *self, int kind, const char *name, double submitted_at,
                  double started_at);

/* After a fault, each rank writes its own events beside the path. */
void timeline_salvage(timeline *self, const logger *log);

#endif
