#include "runtime/step/header.h"

#include "runtime/checkpoint/save.h"
#include "runtime/checkpoint/snapshots/due.h"
#include "runtime/describe.h"
#include "runtime/model/groups.h"
#include "runtime/outfeed/feeds.h"
#include "runtime/sampler/usage.h"
#include "runtime/step/batch/gradients.h"
#include "runtime/step/batch/partial_sums.h"
#include "runtime/step/checks/equal_gradients.h"
#include "runtime/step/checks/replica_check.h"

/* The first two flags need a further exchange, as do those of log_queue.h. Most steps set none of
 * these, and so exchange only the header. */
enum {
  LACKS_GRADIENTS = 1,
  WANTS_REPLICA_CHECK = 2,
  HAS_SAMPLE_WEIGHT = 4,
  HAS_JOINED = 8,
  WANTS_TO_STOP = 16,
  HAS_ACCUMULATED = 32,
  WANTS_STATISTICS = 64,
  IS_ASYNC = 128,
  WANTS_TO_SAVE = 256,
  GRADIENTS_MAY_DIFFER = 512,
  SKIPS = 1024,
  WITHDRAWS = 2048,
  HAS_MICRO_BATCH_TOTAL = 4096,
  WANTS_RESTART = 8192
};
_Static_assert(WANTS_RESTART < 1 << LOG_QUEUE_FIRST_FLAG_BIT, "the log queue's flags lie above");

/* Combines the ranks' flags and sample weights. Without weights the divisor is the number of ranks,
 * those that have joined included. */
static halay_status merge_headers(const call_header *headers, int ranks, uint32_t *flags,
                                  double *total_weight) {
  int root = 0;
  while (headers[root].flags & HAS_JOINED) root++;
  bool has_weights = headers[root].flags & HAS_SAMPLE_WEIGHT;
  *total_weight = has_weights ? 0 : ranks;
  for (int rank = 0; rank < ranks; rank++) *flags |= headers[rank].flags;
  for (int rank = 0; rank < ranks; rank++) {
    if (headers[rank].flags & HAS_JOINED) continue;
    if (*flags & WITHDRAWS && !(headers[rank].flags & WITHDRAWS))
      return FAIL(HALAY_ERROR_MISMATCH,
                  "halay_step: rank %d steps while another is in halay_withdraw_gradients", rank);
    /* A rank that skips the batch may have failed before it knew its weight. */
    if (*flags & (SKIPS | WITHDRAWS)) continue;
    if (has_weights != ((headers[rank].flags & HAS_SAMPLE_WEIGHT) != 0))
      return FAIL(HALAY_ERROR_MISMATCH,
                  "halay_step: rank %d gave a sample weight, but rank %d did not",
                  has_weights ? root : rank, has_weights ? rank : root);
    if (has_weights) *total_weight += headers[rank].sample_weight;
  }
  return HALAY_OK;
}

/* A program may leave out the tensors that a batch does not use, so one wait is taken as proof that
 * it knows to wait. */
static halay_status check_weights_awaited(const halay_optimizer *optimizer) {
  const batch_state *batch = &optimizer->batch;
  if (!batch->agreed.overlaps_forward || batch_is_unused(batch) || batch->has_joined ||
      !optimizer->executor->is_no_weight_awaited ||
      !optimizer->executor->is_no_weight_awaited(optimizer))
    return HALAY_OK;
  for (size_t i = 0; i < optimizer->model.trained.count; i++)
    if (has_grad(trained_at(optimizer, i)))
      return FAIL(HALAY_ERROR_ORDER,
                  "halay_step: no halay_param_wait has followed halay_step_async, so the gradient "
                  "of '%s' may come from weights that were still arriving",
                  trained_at(optimizer, i)->name);
  return HALAY_OK;
}

static halay_status check_locally(halay_optimizer *optimizer, uint32_t *checksum) {
  TRY(groups_check(optimizer));
  if (optimizer->batch.use == BATCH_APPLY) {
    TRY(sampler_usage_check_step(optimizer));
    TRY(partial_sums_prepare(optimizer));
  }
  TRY(replica_checksum_collect(optimizer, checksum));
  return check_weights_awaited(optimizer);
}

static uint32_t own_flags(halay_optimizer *optimizer) {
  uint32_t flags = log_queue_step_flags(&optimizer->log_queue);
  if (optimizer->layout.needs_replica_check) flags |= WANTS_REPLICA_CHECK;
  if (optimizer->batch.has_sample_weight) flags |= HAS_SAMPLE_WEIGHT;
  if (optimizer->batch.has_joined) flags |= HAS_JOINED;
  if (optimizer->batch.use == BATCH_SKIP) flags |= SKIPS;
  if (optimizer->batch.use == BATCH_WITHDRAW) flags |= WITHDRAWS;
  if (optimizer->batch.micro_batches > 0) flags |= HAS_ACCUMULATED;
  if (optimizer->batch.total_micro_batches > 0) flags |= HAS_MICRO_BATCH_TOTAL;
  if (!optimizer->batch.expects_equal_gradients) flags |= GRADIENTS_MAY_DIFFER;
  if (stop_poll(&optimizer->stop)) flags |= WANTS_TO_STOP;
  if (save_interval_has_passed(optimizer->checkpoints)) flags |= WANTS_TO_SAVE;
  if (snapshots_are_automatic(optimizer->checkpoints) &&
      snapshots_want_restart(optimizer->checkpoints))
    flags |= WANTS_RESTART;
  if (feeds_want_statistics(optimizer)) flags |= WANTS_STATISTICS;
  return flags;
}

/* `flags` has those of all ranks. */
static halay_status act_on_flags(halay_optimizer *optimizer, uint32_t flags) {
  communicator *comm = optimizer->context->comm;
  /* A withdrawal leaves the other flags, such as a request to stop, to the step that follows. */
  if (flags & WITHDRAWS) {
    batch_set_agreed(&optimizer->batch, (batch_flags){.use = BATCH_WITHDRAW});
    return HALAY_OK;
  }
  if (flags & HAS_MICRO_BATCH_TOTAL && !(flags & SKIPS)) TRY(partial_sums_check_total(optimizer));
  if (flags & WANTS_REPLICA_CHECK) TRY(replica_check_written(optimizer));
  if (flags & LACKS_GRADIENTS)
    TRY(comm_merge_bits(comm, optimizer->work.is_active, optimizer->model.trained.count));
  /* Within one host, the reduction costs no more than the check would. With `reproducible` it must
   * run anyway, since a sum of equal terms may round. */
  bool are_equal = false;
  if (!(flags & (GRADIENTS_MAY_DIFFER | HAS_JOINED | SKIPS)) && comm->topology.host_count > 1 &&
      !optimizer->layout.reproducible)
    TRY(equal_gradients_check(optimizer, &are_equal));
  TRY(checkpoints_begin_step(optimizer->checkpoints));
  TRY(log_queue_step(&optimizer->log_queue, comm, flags, optimizer->batch.has_joined));
  if (flags & WANTS_TO_SAVE) save_choose_due_steps(optimizer);
  if (flags & WANTS_RESTART) snapshots_agree_on_restart(optimizer->checkpoints);
  sampler_usage_note_step(optimizer);
  batch_set_agreed(&optimizer->batch, (batch_flags){.use = flags & SKIPS ? BATCH_SKIP : BATCH_APPLY,
                                                    .travels_as_float32 = flags & HAS_ACCUMULATED,
                                                    .wants_statistics = flags & WANTS_STATISTICS,
                                                    .overlaps_forward = flags & IS_ASYNC,
                                                    .are_gradients_equal = are_equal});
  optimizer->steps.has_joined_ranks = flags & HAS_JOINED;
  optimizer->stop.is_agreed = flags & WANTS_TO_STOP;
  optimizer->stop.is_requested = optimizer->work.has_checksum = false;
  return HALAY_OK;
}

halay_status step_header_exchange(halay_optimizer *optimizer, halay_status status, bool is_async,
                                  double *divisor) {
  halay_context *context = optimizer->context;
  uint32_t checksum = 0;
  if (status == HALAY_OK) status = check_locally(optimizer, &checksum);
  uint32_t flags = own_flags(optimizer) | (is_async ? IS_ASYNC : 0);
  if (status == HALAY_OK && !gradients_mark_present(optimizer)) flags |= LACKS_GRADIENTS;
  TRY(optimizer_check_call(optimizer, (call_check){.call = "halay_step",
                                                   .status = status,
                                                   .describe = describe_hyperparameters,
                                                   .argument = optimizer,
                                                   .digest = hyperparameters_digest(optimizer),
                                                   .sample_weight = optimizer->batch.sample_weight,
                                                   .flags = flags,
                                                   .checksum = checksum}));
  TRY(merge_headers(call_headers(context->comm), context->topology->size, &flags, divisor));
  if (!call_checksums_match(context->comm)) TRY(replica_check_all(optimizer));
  return act_on_flags(optimizer, flags);
}
