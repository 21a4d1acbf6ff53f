/* When each bucket travels between GPUs. */
#ifndef HALAY_RUNTIME_STEP_GPU_OVERLAP_H
#define HALAY_RUNTIME_STEP_GPU_OVERLAP_H

#include "runtime/optimizer.h"

/* Its gradients are as the optimizer's stream now leaves them. */
halay_status schedule_note_complete(halay_optimizer *optimizer, size_t bucket);
/* Collective, and on any thread. */
halay_status schedule_reduce(halay_optimizer *optimizer, size_t bucket, bool is_wide);
/* Collective, after the step's header. The link's stream then has every sum. */
halay_status schedule_finish_reductions(halay_optimizer *optimizer);

/* Collective. Sends the new weights round, first to last. */
halay_status schedule_publish(halay_optimizer *optimizer);
/* Make the optimizer's stream wait for new weights. On the CPU they do nothing. */
halay_status schedule_await_tensor(halay_optimizer *optimizer, size_t tensor);
halay_status schedule_await_all(halay_optimizer *optimizer);
bool schedule_has_unawaited(const halay_optimizer *optimizer);

#endif
