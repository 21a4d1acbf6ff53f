/* Times several variants in one run. */
#pragma once

#include "bench/c/variant.h"

enum { MAX_VARIANTS = 4, MAX_STEPS = 1000000 };

typedef struct timing {
  int64_t steps;
  variant *variants[MAX_VARIANTS]; /* Halay's own call comes first */
  double median_ms[MAX_VARIANTS];
  int count;
} timing;

static inline void timing_add(timing *self, variant *added) {
  self->variants[self->count++] = added;
}

/* Collective. Runs each variant `steps` times, and sets `median_ms`. */
void timing_run(timing *self);
