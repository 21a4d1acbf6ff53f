/* A step on CPUs, as the fewest passes over memory that its options allow. A pass reduces, updates
 * and allgathers each bucket while it is in cache. */
#include "runtime/step/batch/gradients.h"
#include "runtime/step/batch/overlap.h"
#include "runtime/step/checks/replica_check.h"
#include "runtime/step/cpu/pass.h"
#include "runtime/step/launch.h"
#include "runtime/step/matrices/phase.h"

static halay_status launch_on_held(const halay_optimizer *optimizer, kernel_op op,
                                   const algorithm_descriptor *algorithm, stream_handle stream) {
  const plan *planned = &optimizer->layout.plan;
  shard_range held = optimizer->layout.holders.held;
  for (size_t i = 0; holds_all_state(optimizer) && i < planned->section_count; i++)
    if (algorithm_matches(section_at(optimizer, i)->algorithm, algorithm))
      TRY(launch_locally(optimizer, op, planned->sections[i].first_block,
                         planned->sections[i].end_block, section_at(optimizer, i)->dtype, stream));
  for (size_t i = 0; !holds_all_state(optimizer) && i < planned->bucket_count; i++) {
    const size_t *cuts = planned->buckets[i].block_cuts;
    const section *part = section_at(optimizer, planned->buckets[i].section);
    if (algorithm_matches(part->algorithm, algorithm))
      TRY(launch_locally(optimizer, op, cuts[held.first], cuts[held.end], part->dtype, stream));
  }
  return HALAY_OK;
}

static halay_status exchange(halay_optimizer *optimizer, const sendrecv *sendrecvs) {
  return comm_exchange(optimizer->context->comm, sendrecvs);
}

static pass summing_pass(const halay_optimizer *optimizer, kernel_op op, bool is_early) {
  return (pass){op, has_state_copies(optimizer) ? ALLGATHER_SUMS : ALLGATHER_NOTHING, is_early,
                .algorithm = ALL_ALGORITHMS};
}

/* Whether the sum needs a pass of its own, instead of being part of the first. Between hosts an
 * owner cannot take the norms of a sum that it has yet to round, or whose shard it does not hold.
 */
static bool needs_pass_to_sum(const halay_optimizer *optimizer) {
  return has_state_copies(optimizer) &&
         (optimizer->context->topology->host_count > 1 || !needs_norm_pass(optimizer));
}

static halay_status begin_update(halay_optimizer *optimizer) {
  optimizer->work.is_summed = !optimizer->batch.agreed.are_gradients_equal;
  if (optimizer->context->topology->size == 1) return gradients_store_local_sum(optimizer);
  if (!optimizer->work.is_summed || !needs_pass_to_sum(optimizer)) return HALAY_OK;
  return cpu_pass_run(optimizer, summing_pass(optimizer, KERNEL_SUM, false));
}

static halay_status run_pass(halay_optimizer *optimizer, kernel_op op,
                             const algorithm_descriptor *algorithm) {
  if (optimizer->work.tables.scalars->skips) return HALAY_OK;
  bool is_local = optimizer->layout.holders.shards_within_host;
  if (writes_sum(op) && optimizer->context->topology->size > 1 && !is_local)
    return cpu_pass_run(optimizer, summing_pass(optimizer, op, false));
  if (holds_all_state(optimizer)) return launch_on_held(optimizer, op, algorithm, NULL);
  return cpu_pass_run(optimizer,
                      (pass){op, updates_weights(op) ? ALLGATHER_WEIGHTS : ALLGATHER_NOTHING,
                             .is_local = is_local, .algorithm = algorithm});
}

/* Ranks share each block's norms, not each shard's, so no sum depends on who holds what. */
static halay_status run_norm_phase(halay_optimizer *optimizer, kernel_op op) {
  const kernel_tables *tables = &optimizer->work.tables;
  if (tables->scalars->skips) return HALAY_OK;
  if (op == KERNEL_CLIP || !holds_all_state(optimizer))
    TRY(allgather_block_table(optimizer, tables->norms, sizeof(kernel_norms)));
  return launch_norm_phase(optimizer, op, NULL);
}

static halay_status run_matrix_phase(halay_optimizer *optimizer,
                                     const algorithm_descriptor *algorithm) {
  return optimizer->work.tables.scalars->skips ? HALAY_OK : matrix_phase_run(optimizer, algorithm);
}

static halay_status end_update(halay_optimizer *optimizer, bool applies) {
  if (!applies || optimizer->work.tables.scalars->skips) return HALAY_OK;
  return replica_checksum_launch(optimizer, NULL);
}

/* Within a host's shared memory, an early sum would only be one more pass for the same cores. */
static bool can_overlap(const halay_optimizer *optimizer, const section *part) {
  const halay_context *context = optimizer->context;
  return context->topology->size > 1 && !part->transport->is_direct &&
         context->engine->may_have_thread;
}

/* The buckets that are ready share one pass, since one alone cannot keep the network busy. */
static halay_status reduce_early(halay_optimizer *optimizer, size_t bucket, bool is_last) {
  optimizer->work.progress[bucket].is_due = true;
  return is_last ? cpu_pass_run(optimizer, summing_pass(optimizer, KERNEL_SUM, true)) : HALAY_OK;
}

static halay_status create_matrix_backend(const halay_context *context, matrix_backend **result) {
  return cpu_matrix_backend_create(context->settings.threads, result);
}

const step_executor cpu_executor = {.exchange = exchange,
                                    .prepare_gradients = complete_remaining_gradients,
                                    .begin_update = begin_update,
                                    .run_pass = run_pass,
                                    .run_norm_phase = run_norm_phase,
                                    .run_matrix_phase = run_matrix_phase,
                                    .end_update = end_update,
                                    .can_overlap = can_overlap,
                                    .reduce_early = reduce_early,
                                    .launch_on_held = launch_on_held,
                                    .wire_type = gradients_wire_type,
                                    .create_matrix_backend = create_matrix_backend};
