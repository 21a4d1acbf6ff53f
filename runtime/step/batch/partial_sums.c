#include "runtime/step/batch/partial_sums.h"

#include "core/util.h"
#include "runtime/step/batch/gradients.h"

#include <inttypes.h>
#include <stdlib.h>

static const int64_t max_micro_batches = (int64_t)1 << 31;

static uint64_t per_rank(const halay_optimizer *optimizer) {
  return micro_batches_per_rank(optimizer->batch.total_micro_batches,
                                optimizer->context->topology->size);
}

static uint64_t first_of(const halay_optimizer *optimizer, int rank) {
  return min_size(per_rank(optimizer) * (uint64_t)rank, optimizer->batch.total_micro_batches);
}

static uint64_t own_count(const halay_optimizer *optimizer) {
  int rank = optimizer->context->topology->rank;
  return first_of(optimizer, rank + 1) - first_of(optimizer, rank);
}

halay_status halay_set_micro_batches(halay_optimizer *optimizer, int64_t total) {
  REQUIRE(optimizer);
  if (!optimizer->layout.reproducible || optimizer->layout.borrows_gradients)
    return FAIL(HALAY_ERROR_ARGUMENT, "%s needs the option reproducible, and no borrowed gradients",
                __func__);
  if (total < 1 || total > max_micro_batches)
    return FAIL(HALAY_ERROR_ARGUMENT, "%s: the total is %" PRId64 ", but must be 1 to 2^31",
                __func__, total);
  TRY(batch_check_empty(&optimizer->batch, __func__));
  optimizer->batch.total_micro_batches = (uint64_t)total;
  optimizer->batch.first_micro_batch = first_of(optimizer, optimizer->context->topology->rank);
  return HALAY_OK;
}

bool partial_sums_need_exchange(const halay_optimizer *optimizer) {
  return optimizer->context->topology->size > 1 && __builtin_popcountll(per_rank(optimizer)) > 1;
}

static void describe_total(const void *batch, mismatch_details *out) {
  details_add(out, "a total of %" PRIu64 " from halay_set_micro_batches",
              ((const batch_state *)batch)->total_micro_batches);
}

halay_status partial_sums_check_total(const halay_optimizer *optimizer) {
  return optimizer_check_call(optimizer, (call_check){.call = "halay_step",
                                                      .describe = describe_total,
                                                      .argument = &optimizer->batch});
}

/* ---- The exchange. Every rank works out alike which partial sum goes where. */

typedef struct partial_sum {
  uint64_t first, length;
  int from, to;
  int round;       /* two ranks exchange one partial sum in each round */
  int accumulator; /* on this rank, if that is `from` or `to` */
} partial_sum;

typedef struct partial_sum_iterator {
  partial_sum current;
  int computed, received; /* by this rank, so far */
} partial_sum_iterator;

/* Visits all ranks' partial sums in the order of their micro-batches. `self` starts as zeros. */
static bool next_partial_sum(const halay_optimizer *optimizer, partial_sum_iterator *self) {
  int rank = optimizer->context->topology->rank;
  partial_sum before = self->current;
  partial_sum one = {.first = before.first + before.length};
  uint64_t share = per_rank(optimizer);
  if (share == 0 || one.first == optimizer->batch.total_micro_batches) return false;
  uint64_t regrouped_length = 2 * subtree_length(0, share);
  one.from = (int)(one.first / share);
  one.to = (int)(one.first / regrouped_length);
  one.length = subtree_length(one.first, first_of(optimizer, one.from + 1));
  if (one.from != one.to && one.from == before.from && one.to == before.to)
    one.round = before.round + 1;
  if (one.from == rank)
    one.accumulator = self->computed++;
  else if (one.to == rank)
    one.accumulator =
        subtree_count(first_of(optimizer, rank), first_of(optimizer, rank + 1)) + self->received++;
  self->current = one;
  return true;
}

halay_status partial_sums_prepare(halay_optimizer *optimizer) {
  const batch_state *batch = &optimizer->batch;
  if (batch->total_micro_batches == 0) return HALAY_OK;
  uint64_t count = own_count(optimizer);
  if (batch->micro_batches != count && batch->micro_batches + 1 != count)
    return FAIL(HALAY_ERROR_ORDER,
                "halay_step: this rank has %" PRIu64 " of the batch's %" PRIu64
                " micro-batches, but has called halay_accumulate %" PRIu64 " time(s)",
                count, batch->total_micro_batches, batch->micro_batches);
  if (!partial_sums_need_exchange(optimizer)) return HALAY_OK;
  partial_sum_iterator all = {0};
  while (next_partial_sum(optimizer, &all)) continue;
  if (all.computed + all.received > MAX_ACCUMULATORS)
    return FAIL(HALAY_ERROR_UNSUPPORTED,
                "halay_step: %" PRIu64 " micro-batches a rank need more than %d accumulators; use "
                "larger micro-batches",
                per_rank(optimizer), MAX_ACCUMULATORS);
  return accumulators_allocate(optimizer, all.computed + all.received);
}

static halay_status exchange(halay_optimizer *optimizer, const section *part, sendrecv *sendrecvs) {
  const comm_topology *topology = optimizer->context->topology;
  for (int round = 0, last_round = 0; round <= last_round; round++) {
    memset(sendrecvs, 0, (size_t)topology->size * sizeof *sendrecvs);
    for (partial_sum_iterator all = {0}; next_partial_sum(optimizer, &all);) {
      const partial_sum *one = &all.current;
      if (one->round > last_round) last_round = one->round;
      if (one->round != round || one->from == one->to) continue;
      void *values = part->accumulators[one->accumulator];
      /* A partial sum only ever goes to a lower rank, so no pair has traffic both ways. */
      if (one->from == topology->rank)
        sendrecvs[one->to] = (sendrecv){.from = values, .from_bytes = accumulator_bytes(part)};
      if (one->to == topology->rank)
        sendrecvs[one->from] = (sendrecv){.to = values, .to_bytes = accumulator_bytes(part)};
    }
    TRY(optimizer->executor->exchange(optimizer, sendrecvs));
  }
  return HALAY_OK;
}

/* Adds up the partial sums that this rank now has. Sets `result` to the accumulator that has the
 * total, or to -1 if there were none. */
static halay_status add_up(halay_optimizer *optimizer, int *result) {
  int stack[MAX_ACCUMULATORS] = {0};
  int depth = 0;
  uint64_t count = 0;
  for (partial_sum_iterator all = {0}; next_partial_sum(optimizer, &all);) {
    if (all.current.to != optimizer->context->topology->rank) continue;
    stack[depth++] = all.current.accumulator;
    count += all.current.length;
    for (; depth > 1 && depth > subtree_count(0, count); depth--)
      TRY(accumulators_add(optimizer, stack[depth - 1], stack[depth - 2]));
  }
  for (; depth > 1; depth--) TRY(accumulators_add(optimizer, stack[depth - 1], stack[depth - 2]));
  *result = depth > 0 ? stack[0] : -1;
  return HALAY_OK;
}

halay_status partial_sums_regroup(halay_optimizer *optimizer) {
  if (!partial_sums_need_exchange(optimizer)) return HALAY_OK;
  batch_state *batch = &optimizer->batch;
  TRY(accumulators_include_active(optimizer));
  if (batch->micro_batches < own_count(optimizer)) TRY(accumulators_take_gradients(optimizer));
  for (size_t i = 0; i < optimizer->layout.sections.count; i++)
    TRY(exchange(optimizer, section_at(optimizer, i), optimizer->work.sendrecvs));
  int total = -1;
  TRY(add_up(optimizer, &total));
  for (size_t i = 0; total > 0 && i < optimizer->layout.sections.count; i++) {
    void **accumulators = section_at(optimizer, i)->accumulators;
    void *first = accumulators[0];
    accumulators[0] = accumulators[total];
    accumulators[total] = first;
  }
  /* The rest of the step sees a batch of one accumulated micro-batch, or of none. */
  batch->first_micro_batch = 0;
  batch->micro_batches = total >= 0;
  batch->status = BATCH_ACCUMULATING;
  return HALAY_OK;
}
