/* An outfeed is a queue of records on this rank: gradients, statistics, or a program's own values.
 * It changes no number. */
#ifndef HALAY_OUTFEED_H
#define HALAY_OUTFEED_H

#include <halay/optimizer.h>

typedef struct halay_outfeed halay_outfeed;

/* The context owns the result. It holds up to `capacity_bytes` of records, or 256 MiB for 0. A call
 * whose record would not fit fails with HALAY_ERROR_RESOURCE, and changes nothing. */
HALAY_API halay_status halay_outfeed_create(halay_context *context, size_t capacity_bytes,
                                            halay_outfeed **queue);

typedef struct halay_outfeed_options {
  size_t size;
  /* "before_apply" (default): in each step, this rank's accumulated gradients, still scaled.
   * "after_compute": the same for each micro-batch.
   * "statistics": in each step, four numbers for each tensor, from the averaged gradient. */
  const char *mode;
  /* Keeps the keys that contain one of these. NULL keeps all; an empty list keeps none. Filters
   * that keep no key are an error: at once, or at the first record if tensors await a commit. */
  const char *const *filters;
  size_t filter_count;
  int64_t every_steps; /* default: 1 */
} halay_outfeed_options;

#define HALAY_OUTFEED_DEFAULTS .size = sizeof(halay_outfeed_options)

/* Between batches, on any of the ranks. A record lists the tensors that have a gradient, last
 * first. A key is the tensor's name and "_grad", or for statistics "_grad_norm", "_weight_norm",
 * "_trust_ratio" and "_non_finite". Making a record waits for the GPU. */
HALAY_API halay_status halay_optimizer_add_outfeed(halay_optimizer *optimizer, halay_outfeed *queue,
                                                   const halay_outfeed_options *options);
HALAY_API halay_status halay_optimizer_remove_outfeeds(halay_optimizer *optimizer);

/* Adds a record of one entry, copied from host memory. */
HALAY_API halay_status halay_outfeed_enqueue(halay_outfeed *queue, const char *key,
                                             const float *values, int64_t length);
/* Whether the queue has ever had a record. */
HALAY_API bool halay_outfeed_enqueued(const halay_outfeed *queue);

/* Takes out all records, to be read until the next dequeue. Record 0 is the oldest. */
HALAY_API halay_status halay_outfeed_dequeue(halay_outfeed *queue, size_t *record_count);
/* 0 if there is no such record. */
HALAY_API size_t halay_outfeed_entry_count(const halay_outfeed *queue, size_t record);

typedef struct halay_outfeed_entry {
  size_t size;
  const char *key;
  const float *values;
  int64_t length;
} halay_outfeed_entry;

#define HALAY_OUTFEED_ENTRY_DEFAULTS .size = sizeof(halay_outfeed_entry)

HALAY_API halay_status halay_outfeed_read(const halay_outfeed *queue, size_t record, size_t index,
                                          halay_outfeed_entry *entry);

#endif
