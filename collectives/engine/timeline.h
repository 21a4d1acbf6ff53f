/* Records every rank's operations as Chrome trace events, on rank 0's clock. Each rank keeps its
 * events in memory until the timeline stops, so recording costs no message and no write. */
#pragma once

#include "collectives/comm/communicator.h"
#include "core/containers/buffer.h"

#include <stdio.h>

typedef struct timeline {
  _Atomic bool is_on;
  int rank;
  char path[VALUE_BYTES];
  FILE *file;    /* open only on rank 0 */
  double origin; /* the start, on this rank's clock */
  buffer events;
  size_t event_count, dropped;
} timeline;

/* Both are collective. Only rank 0's path is used. If that is empty, no timeline starts. */
halay_status timeline_start(timeline *self, communicator *comm, const char *path);
halay_status timeline_stop(timeline *self, communicator *comm, const logger *log);
void timeline_free(timeline *self);

/* Adds the time from an operation's submission to its first run. Waits may overlap each other. */
void timeline_add_wait(timeline *self, const char *name, double began_at, double ended_at);
/* Adds an operation's run in one batch. Viewers need a rank's runs to nest, so all operations of a
 * batch get the same times, and a group gets one run for each batch that it has a part in. */
void timeline_add_run(timeline *self, int kind, const char *name, double began_at, double ended_at);

/* After a fault the events cannot be gathered, so each rank writes its own to PATH.rankN. */
void timeline_salvage(timeline *self, const logger *log);
