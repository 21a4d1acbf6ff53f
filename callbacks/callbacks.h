#ifndef HALAY_CALLBACKS_CALLBACKS_H
#define HALAY_CALLBACKS_CALLBACKS_H

#include "core/list.h"

#include <halay/callbacks.h>

typedef enum phase { BEFORE_TRAINING, BETWEEN_EPOCHS, BETWEEN_BATCHES, IN_BATCH } phase;

/* What the rate callbacks of one list share. */
typedef struct rate_control {
  list schedules; /* the entries own them */
  double *bases;  /* one for each group seen so far */
  size_t base_count;
  bool has_seen_a_batch;
} rate_control;

struct halay_callbacks {
  list entries;
  phase phase;
  bool is_dispatching;
  halay_event where; /* the latest hook's */
  halay_logs *spare_logs;
  rate_control rates;
};

/* Adds a callback whose `user` is a copy of `state`, and gives that copy unless `copy` is NULL. */
halay_status callbacks_add_stock(halay_callbacks *callbacks, halay_callback callback,
                                 const void *state, size_t bytes, void **copy);

#endif
