/* An outfeed is a queue of records on this rank: gradients, statistics, or a program's own values.
 * Recording does not change the results of training. */
#ifndef HALAY_OUTFEED_H
#define HALAY_OUTFEED_H

#include <halay/optimizer.h>

typedef struct halay_outfeed halay_outfeed;

/* The context owns the queue, which holds up to `capacity_bytes` of records; 0 means 256 MiB. A
 * call whose record would not fit fails with HALAY_ERROR_RESOURCE, and changes nothing. */
HALAY_API halay_status halay_outfeed_create(halay_context *context, size_t capacity_bytes,
                                            halay_outfeed **queue);

typedef struct halay_outfeed_options {
  size_t size;
  /* "before_apply" (default): in each step, this rank's accumulated gradients, still scaled.
   * "after_compute": the same for each micro-batch.
   * "statistics": in each step, four numbers for each tensor, from the averaged gradient. */
  const char *mode;
  /* Only keys that contain one of these strings are recorded. NULL keeps all keys, and an empty
   * list keeps none. Filters that match no key are an error: at once, or at the first record if
   * some tensors are not yet committed. */
  const char *const *filters;
  size_t filter_count;
  int64_t every_steps; /* default: 1 */
} halay_outfeed_options;

#define HALAY_OUTFEED_DEFAULTS .size = sizeof(halay_outfeed_options)

/* Call this between batches, on any of the ranks. A record lists the tensors that have a gradient,
 * in reverse order. A key is the tensor's name followed by "_grad", or for statistics by
 * "_grad_norm", "_weight_norm", "_trust_ratio" or "_non_finite". Recording waits for the GPU. */
HALAY_API halay_status halay_optimizer_add_outfeed(halay_optimizer *optimizer, halay_outfeed *queue,
                                                   const halay_outfeed_options *options);
HALAY_API halay_status halay_optimizer_remove_outfeeds(halay_optimizer *optimizer);

/* Adds a record of one entry, copied from host memory. */
HALAY_API halay_status halay_outfeed_enqueue(halay_outfeed *queue, const char *key,
                                             const float *values, int64_t length);
/* Whether the queue has ever had a record. */
HALAY_API bool halay_outfeed_enqueued(const halay_outfeed *queue);

/* Takes out all records. You can read them until the next dequeue, and record 0 is the oldest. */
HALAY_API halay_status halay_outfeed_dequeue(halay_outfeed *queue, size_t *record_count);
/* Returns 0 if there is no such record. */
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
