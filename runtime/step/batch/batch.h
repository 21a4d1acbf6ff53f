/* The batch whose gradients the next step will use.
 *
 *   empty --halay_accumulate--> accumulating --halay_param_ready--> marked ready --step--> empty
 *
 * Either middle status may be left out. */
#pragma once

#include "runtime/model/model.h"

typedef enum batch_status { BATCH_EMPTY, BATCH_ACCUMULATING, BATCH_MARKED_READY } batch_status;

/* What a step does with its batch. One rank's skip applies to all, but all must withdraw together.
 */
typedef enum batch_use {
  BATCH_APPLY,
  BATCH_SKIP,    /* see halay_skip_batch */
  BATCH_WITHDRAW /* see halay_withdraw_gradients; such a step is not counted */
} batch_use;

/* What the ranks found in the latest step's header. */
typedef struct batch_flags {
  batch_use use;
  bool travels_as_float32;  /* some rank has accumulated 16-bit gradients in float32 */
  bool wants_statistics;    /* an outfeed wants statistics */
  bool overlaps_forward;    /* some rank is in halay_step_async */
  bool are_gradients_equal; /* all ranks have the same gradients, so the step reduces nothing */
} batch_flags;

typedef struct batch_state {
  batch_status status;
  batch_use use;          /* what this rank asks for */
  uint64_t micro_batches; /* in the accumulators */
  /* From halay_set_micro_batches, or else 0: the count over all ranks, and this rank's first. */
  uint64_t total_micro_batches, first_micro_batch;
  bool has_sample_weight, expects_equal_gradients;
  double sample_weight;
  bool has_joined;         /* this rank takes the step from inside halay_join, with no gradients */
  bool may_lack_gradients; /* until this is set, a step need not look for missing gradients */
  batch_flags agreed;
} batch_state;

/* Both fail with HALAY_ERROR_ORDER, in the name of the public function `call`. */
halay_status batch_check_empty(const batch_state *self, const char *call);
halay_status batch_check_none_ready(const batch_state *self, const char *call);

/* Whether this rank knows that the step will not use its gradients. */
static inline bool batch_is_unused(const batch_state *self) {
  return self->use != BATCH_APPLY || (self->has_sample_weight && self->sample_weight == 0);
}

static inline void batch_set_use(batch_state *self, batch_use use) { self->use = use; }

static inline void batch_set_agreed(batch_state *self, batch_flags agreed) {
  self->agreed = agreed;
}

static inline void batch_set_joined(batch_state *self, bool has_joined) {
  self->has_joined = has_joined;
  self->may_lack_gradients |= has_joined;
}

/* Empties the batch, and clears the marks on the `trained` tensors. */
void batch_reset(batch_state *self, const list *trained);
