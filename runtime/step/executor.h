/* What a step does differently on CPUs and on GPUs. step.c drives either through this table. */
#pragma once

#include "runtime/sharding/section.h"

typedef struct step_executor {
  /* A step returns once its work is queued, so the host learns its results later. */
  bool only_queues;

  /* ---- A step calls these in this order, after its header. All are collective. */

  /* As comm_exchange, on the optimizer's device and in its stream's order. Few steps need this. */
  halay_status (*exchange)(halay_optimizer *optimizer, const sendrecv *sendrecvs);
  /* Completes this rank's gradients. A GPU also queues their reduction, which on CPUs is part of
   * the first pass. */
  halay_status (*prepare_gradients)(halay_optimizer *optimizer);
  /* A step with nothing to apply skips the next four functions. Any other step has computed its
   * coefficients before it calls them. */
  halay_status (*begin_update)(halay_optimizer *optimizer);
  halay_status (*run_pass)(halay_optimizer *optimizer, kernel_op op,
                           const algorithm_descriptor *algorithm);
  halay_status (*run_norm_phase)(halay_optimizer *optimizer, kernel_op op);
  halay_status (*run_matrix_phase)(halay_optimizer *optimizer,
                                   const algorithm_descriptor *algorithm);
  /* Afterwards every rank has the new weights, or has them on their way. */
  halay_status (*end_update)(halay_optimizer *optimizer, bool applies);

  /* ---- Reducing buckets during the backward pass. */

  bool (*can_overlap)(const halay_optimizer *optimizer, const section *part);
  /* Optional. The bucket's gradients are final once the optimizer's stream gets here. */
  halay_status (*record_bucket)(halay_optimizer *optimizer, size_t bucket);
  /* Collective. The engine calls it on any thread, so it reads nothing that changes before the
   * step. `is_last` marks the last of the buckets that are ready together. */
  halay_status (*reduce_early)(halay_optimizer *optimizer, size_t bucket, bool is_last);

  /* ---- Outside a step. */

  /* Runs `op` on the algorithm's blocks whose state this rank holds, with no communication. */
  halay_status (*launch_on_held)(const halay_optimizer *optimizer, kernel_op op,
                                 const algorithm_descriptor *algorithm, stream_handle stream);
  /* Optional. Makes the optimizer's stream wait for the new weights of the blocks before `end`. */
  halay_status (*await_weights)(halay_optimizer *optimizer, size_t end);
  /* Optional. Whether new weights are on their way, and the stream has waited for none of them. */
  bool (*is_no_weight_awaited)(const halay_optimizer *optimizer);

  /* ---- A commit. */

  /* The type that a section's gradients travel as. */
  halay_dtype (*wire_type)(const halay_optimizer *optimizer, const section *part, bool as_float32);
  halay_status (*create_matrix_backend)(const halay_context *context, matrix_backend **result);
  /* Optional and local. Allocates what the executor needs for the extended plan. */
  halay_status (*extend)(halay_optimizer *optimizer);
  /* Optional. Keeps or frees what `extend` made, if it ran, and sets workspace.device. */
  void (*end_commit)(halay_optimizer *optimizer, bool succeeded);
  /* Optional. */
  void (*release)(halay_optimizer *optimizer);
} step_executor;

/* These are in cpu/executor.c and gpu/executor.c. */
extern const step_executor cpu_executor, gpu_executor;
