#include "runtime/step/header.h"

#include "runtime/checkpoint/interval.h"
#include "runtime/describe.h"
#include "runtime/memory.h"
#include "runtime/outfeed/feeds.h"
#include "runtime/sampler/usage.h"
#include "runtime/step/checks/replica_checksum.h"
#include "runtime/step/checks/replicas.h"
#include "runtime/step/gradients.h"
#include "runtime/step/stop_signal.h"

/* The first two call for a further exchange, as do the flags of log_queue.h, so most steps need
 * none. */
enum {
  LACKS_GRADIENTS = 1,
  WANTS_REPLICA_CHECK = 2,
  HAS_SAMPLE_WEIGHT = 4,
  HAS_JOINED = 8,
  WANTS_TO_STOP = 16,
  HAS_ACCUMULATED = 32,
  WANTS_STATISTICS = 64,
  IS_ASYNC = 128,
  WANTS_TO_SAVE = 256
};
_Static_assert(WANTS_TO_SAVE < 1 << LOG_QUEUE_FIRST_FLAG_BIT, "the log queue's flags lie above");

/* The reciprocal of a total weight must be a normal float32. */
static const double min_sample_weight = 1e-30;
static const double max_sample_weight = 1e30;

halay_status halay_set_sample_weight(halay_optimizer *optimizer, double weight) {
  REQUIRE(optimizer);
  if (weight != 0 && !(weight >= min_sample_weight && weight <= max_sample_weight))
    return FAIL(HALAY_ERROR_ARGUMENT, "the sample weight is %g, but must be 0 or from %g to %g",
                weight, min_sample_weight, max_sample_weight);
  optimizer->has_sample_weight = true;
  optimizer->sample_weight = weight;
  return HALAY_OK;
}

halay_status halay_request_stop(halay_optimizer *optimizer) {
  REQUIRE(optimizer);
  optimizer->wants_to_stop = true;
  return HALAY_OK;
}

bool halay_should_stop(const halay_optimizer *optimizer) {
  REQUIRE_OR(optimizer, false);
  return optimizer->should_stop;
}

/* A rank that has joined counts as a rank, but has no samples. */
static halay_status pool_headers(const call_header *headers, int ranks, uint32_t *flags,
                                 double *total_weight) {
  int leader = 0;
  while (headers[leader].flags & HAS_JOINED) leader++;
  bool has_weights = headers[leader].flags & HAS_SAMPLE_WEIGHT;
  *total_weight = has_weights ? 0 : ranks;
  for (int rank = 0; rank < ranks; rank++) {
    *flags |= headers[rank].flags;
    if (headers[rank].flags & HAS_JOINED) continue;
    if (has_weights != ((headers[rank].flags & HAS_SAMPLE_WEIGHT) != 0))
      return FAIL(HALAY_ERROR_MISMATCH,
                  "halay_step: rank %d gave a sample weight, but rank %d did not",
                  has_weights ? leader : rank, has_weights ? rank : leader);
    if (has_weights) *total_weight += headers[rank].weight;
  }
  return HALAY_OK;
}

halay_status step_header_exchange(halay_optimizer *optimizer, halay_status status,
                                  double *divisor) {
  halay_context *context = optimizer->context;
  uint32_t checksum = 0;

  if (status == HALAY_OK) status = groups_check(optimizer);
  if (status == HALAY_OK) status = sampler_usage_check_step(optimizer);
  if (status == HALAY_OK) status = replica_checksum_collect(optimizer, &checksum);
  if (status == HALAY_OK) status = memory_check_awaited(optimizer);
  uint32_t flags = log_queue_step_flags(&optimizer->log_queue);
  if (status == HALAY_OK && !gradients_mark_present(optimizer)) flags |= LACKS_GRADIENTS;
  if (optimizer->needs_replica_check) flags |= WANTS_REPLICA_CHECK;
  if (optimizer->has_sample_weight) flags |= HAS_SAMPLE_WEIGHT;
  if (optimizer->has_joined) flags |= HAS_JOINED;
  if (optimizer->stops_on_signal && stop_signal_has_come(&optimizer->signals_seen))
    optimizer->wants_to_stop = true;
  if (interval_has_passed(optimizer->checkpoints)) flags |= WANTS_TO_SAVE;
  if (optimizer->wants_to_stop) flags |= WANTS_TO_STOP;
  if (optimizer->micro_batches > 0) flags |= HAS_ACCUMULATED;
  if (feeds_want_statistics(optimizer)) flags |= WANTS_STATISTICS;
  if (optimizer->is_in_async_step) flags |= IS_ASYNC;
  TRY(optimizer_check_call(optimizer, (call_check){.call = "halay_step",
                                                   .status = status,
                                                   .describe = describe_hyperparameters,
                                                   .argument = optimizer,
                                                   .digest = hyperparameters_digest(optimizer),
                                                   .weight = optimizer->sample_weight,
                                                   .flags = flags,
                                                   .checksum = checksum}));
  TRY(pool_headers(call_headers(context->comm), context->topology->size, &flags, divisor));
  if (!call_checksums_match(context->comm)) TRY(replicas_compare_all(optimizer));
  TRY(flags & WANTS_REPLICA_CHECK ? replicas_check(optimizer) : replicas_probe_weights(optimizer));
  if (flags & LACKS_GRADIENTS)
    TRY(comm_merge_bits(context->comm, optimizer->work.is_active, optimizer->trained.count));
  TRY(checkpoints_begin_step(optimizer->checkpoints));
  TRY(log_queue_step(&optimizer->log_queue, context->comm, flags, optimizer->has_joined));
  if (flags & WANTS_TO_SAVE) interval_plan_saves(optimizer);
  sampler_usage_note_step(optimizer);
  optimizer->has_joined_ranks = flags & HAS_JOINED;
  optimizer->work.is_wide = flags & HAS_ACCUMULATED;
  optimizer->work.measures = flags & WANTS_STATISTICS;
  optimizer->work.overlaps_forward = flags & IS_ASYNC;
  optimizer->should_stop = flags & WANTS_TO_STOP;
  optimizer->wants_to_stop = optimizer->work.has_checksum = false;
  return HALAY_OK;
}
