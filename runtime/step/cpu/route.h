/* How a bucket travels in one pass. What lies in Halay's memory in the right type goes as it is, in
 * one slice. Anything else is copied through staging, in as many slices as that takes. */
#ifndef HALAY_RUNTIME_STEP_CPU_ROUTE_H
#define HALAY_RUNTIME_STEP_CPU_ROUTE_H

#include "runtime/optimizer.h"

typedef enum publication { PUBLISH_NOTHING, PUBLISH_SUMS, PUBLISH_WEIGHTS } publication;

typedef struct pass {
  kernel_op op;
  publication publishes;
  bool is_early; /* before the step, beside the program, and over only the buckets that are due */
} pass;

/* To the owners, or back from them. */
typedef struct leg {
  bool is_used, is_staged;
  halay_dtype type;
  size_t offset; /* of the flat space in the section's memory, unless staged */
} leg;

/* The same on all ranks. */
typedef struct route {
  const plan_bucket *bucket;
  const section *section;
  leg gather, publish;
  halay_dtype source_type;      /* that of the hosts' partial sums, if there are any */
  bool may_finish, forgets_sum; /* as in a kernel job */
} route;

route route_choose(const halay_optimizer *optimizer, pass what, size_t bucket);

typedef struct slice {
  route route;
  size_t *first_blocks, *end_blocks; /* for each rank */
  transfer transfer;
} slice;

/* Cuts the next slice, from each rank's block in `next`, and moves those on. Returns whether any
 * block is left. */
bool route_slice(const halay_optimizer *optimizer, const route *way, int slot, size_t *next,
                 slice *result);

#endif
