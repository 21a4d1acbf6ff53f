#pragma once

#include "core/containers/list.h"

#include <halay/outfeed.h>

typedef struct record_entry {
  const char *key;
  float *values;
  size_t length;
} record_entry;

/* One allocation has the entries, then their values, then their keys. */
typedef struct queue_record {
  halay_outfeed *queue;
  size_t bytes, count;
  float *next_values;
  char *next_key;
  record_entry entries[];
} queue_record;

struct halay_outfeed {
  halay_context *context;
  size_t capacity_bytes, bytes; /* `bytes` counts queued and pending records */
  size_t pending_records;
  list queued, taken;
  bool has_enqueued;
};

/* Takes a halay_outfeed. */
void outfeed_free(void *item);

typedef struct record_size {
  size_t entries, values, key_bytes;
} record_size;

/* Reserves the record's memory, so that record_add and record_end cannot fail. */
halay_status record_begin(halay_outfeed *queue, record_size size, queue_record **result);
/* Returns where the entry's values go. */
float *record_add(queue_record *self, const char *key, size_t length);
/* Queues the record, unless it has no entry. NULL is ignored. */
void record_end(queue_record *self);
