/* Overlaps the reduction with the backward pass. Once all of a bucket's tensors are marked ready,
 * the bucket is submitted to the engine as a task. The task runs when every rank has submitted it,
 * in the same order as named collectives. The step reduces the buckets that are left. */
#pragma once

#include "runtime/optimizer.h"

/* After the step's header, these do gradients_complete on the buckets that have not had it yet. */
halay_status complete_bucket_once(halay_optimizer *optimizer, size_t bucket);
halay_status complete_remaining_gradients(halay_optimizer *optimizer);
