/* One bucket's journeys between GPUs, queued on the link's stream. */
#ifndef HALAY_RUNTIME_GPU_BUCKET_H
#define HALAY_RUNTIME_GPU_BUCKET_H

#include "runtime/optimizer.h"

/* Leaves the sum over ranks where this rank's update reads it. */
halay_status bucket_reduce(halay_optimizer *optimizer, const plan_bucket *bucket,
                           halay_dtype wire_type);
/* Brings each owner's weights to the other ranks. */
halay_status bucket_publish(halay_optimizer *optimizer, const plan_bucket *bucket);

#endif
