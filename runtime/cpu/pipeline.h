/* One pass of a step over the shards that this rank owns. Each bucket goes through these states,
 * and up to TRANSFER_SLOTS buckets are under way at once:
 *
 *   waiting --pack, open--> opening --kernel, close--> closing --unpack--> done
 *
 * Only adopted tensors are packed and unpacked. */
#ifndef HALAY_RUNTIME_CPU_PIPELINE_H
#define HALAY_RUNTIME_CPU_PIPELINE_H

#include "runtime/optimizer.h"

typedef enum publication { PUBLISH_NOTHING, PUBLISH_GRADIENTS, PUBLISH_WEIGHTS } publication;

typedef struct pass {
  kernel_op op;
  bool gathers; /* the sources are all ranks' gradients, rather than this rank's alone */
  publication publishes;
} pass;

/* Collective. */
halay_status pipeline_run(halay_optimizer *optimizer, pass what);

#endif
