/* When each bucket travels between GPUs.
 *
 * NCCL needs one order on all ranks, but gradients become ready with no agreement. So the order is
 * fixed: first the buckets that the previous step used, last to first, each as soon as it and all
 * before it in that order are ready; then, in the step, any others that are now in use. A rank that
 * is behind catches up in the step. The first step starts nothing early, which also lets NCCL make
 * its connections, for which it blocks the host, while all ranks are known to be there. */
#ifndef HALAY_RUNTIME_GPU_SCHEDULE_H
#define HALAY_RUNTIME_GPU_SCHEDULE_H

#include "runtime/optimizer.h"

/* Starts what the tensors marked ready allow. */
halay_status schedule_start_ready(halay_optimizer *optimizer);
/* Collective, after the step's header. Starts all the other reductions. */
halay_status schedule_finish_reductions(halay_optimizer *optimizer);

/* Collective. Sends the new weights round, first to last. */
halay_status schedule_publish(halay_optimizer *optimizer);
/* Make the optimizer's stream wait for new weights. On the CPU they do nothing. */
halay_status schedule_await_tensor(halay_optimizer *optimizer, size_t tensor);
halay_status schedule_await_all(halay_optimizer *optimizer);
bool schedule_has_unawaited(const halay_optimizer *optimizer);

#endif
