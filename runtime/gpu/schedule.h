/* When each bucket travels between GPUs.
 *
 * A bucket whose tensors are all marked ready becomes a task of the engine's, which runs once every
 * rank has asked for it, in the order of all else. The step reduces whatever is left. */
#ifndef HALAY_RUNTIME_GPU_SCHEDULE_H
#define HALAY_RUNTIME_GPU_SCHEDULE_H

#include "runtime/optimizer.h"

/* The tensor has just been marked ready. */
halay_status schedule_note_ready(halay_optimizer *optimizer, size_t tensor);
/* Collective, after the step's header. */
halay_status schedule_finish_reductions(halay_optimizer *optimizer);

/* Collective. Sends the new weights round, first to last. */
halay_status schedule_publish(halay_optimizer *optimizer);
/* Make the optimizer's stream wait for new weights. On the CPU they do nothing. */
halay_status schedule_await_tensor(halay_optimizer *optimizer, size_t tensor);
halay_status schedule_await_all(halay_optimizer *optimizer);
bool schedule_has_unawaited(const halay_optimizer *optimizer);

#endif
