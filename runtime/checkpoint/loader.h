/* Loading one checkpoint. The ranks share out the checksums; each then reads all that it needs into
 * host memory; and only when all have done so does anything change. */
#ifndef HALAY_RUNTIME_CHECKPOINT_LOADER_H
#define HALAY_RUNTIME_CHECKPOINT_LOADER_H

#include "runtime/checkpoint/checkpoints.h"

/* Collective. With `is_resume`, the step must be the one that other optimizers resumed from.
 * `is_damaged` becomes true on a rank that finds damage. */
halay_status loader_load(halay_checkpoints *to, const char *checkpoint, bool is_resume,
                         bool *is_damaged);

#endif
