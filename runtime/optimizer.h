/* An optimizer holds parts that any code may read. Other folders change a part only through the
 * functions of the folder that is named beside it. */
#pragma once

#include "collectives/comm/call_check.h"
#include "runtime/log_queue.h"
#include "runtime/sharding/layout.h"
#include "runtime/step/batch/batch.h"
#include "runtime/step/batch/sum_tree.h"
#include "runtime/step/executor.h"
#include "runtime/step/history.h"
#include "runtime/step/stop.h"
#include "runtime/step/workspace.h"

#include <halay/checkpoints.h>

struct halay_optimizer {
  halay_context *context;
  uint32_t number;      /* from 1, in order of creation */
  stream_handle stream; /* orders all work on the tensors */
  const step_executor *executor;

  tensor_model model;  /* runtime/model/ */
  shard_layout layout; /* runtime/sharding/ */
  batch_state batch;   /* runtime/step/batch/ */
  loss_scaler scaler;  /* runtime/step/loss_scale/ */
  step_history steps;  /* runtime/step/ */
  stop_request stop;   /* runtime/step/ */
  workspace work;      /* runtime/step/ */

  list outfeeds;
  log_queue log_queue;
  halay_checkpoints *checkpoints; /* may be NULL */
  list tracked_states;
  struct state_stash *stash; /* may be NULL */
};

static inline halay_group *group_at(const halay_optimizer *optimizer, size_t index) {
  return optimizer->model.groups.items[index];
}

static inline halay_param *trained_at(const halay_optimizer *optimizer, size_t tensor) {
  return optimizer->model.trained.items[tensor];
}

/* This never changes once the tensor is committed, although its group may. */
static inline const algorithm_descriptor *algorithm_of(const halay_param *param) {
  return param->group->algorithm;
}

static inline bool some_algorithm_has_trust_ratios(const halay_optimizer *optimizer) {
  for (size_t i = 0; i < optimizer->model.algorithms.count; i++)
    if (has_trust_ratios(first_kernel(optimizer->model.algorithms.items[i]))) return true;
  return false;
}

static inline bool is_committed(const halay_param *param) {
  return param->index < param->optimizer->model.committed;
}

static inline bool is_all_committed(const halay_optimizer *optimizer) {
  return optimizer->model.committed > 0 &&
         optimizer->model.committed == optimizer->model.params.count;
}

static inline section *section_at(const halay_optimizer *optimizer, size_t index) {
  return optimizer->layout.sections.items[index];
}

static inline const allocator *allocator_of(const halay_optimizer *optimizer) {
  return optimizer->context->backend->device;
}

/* NULL if the trained tensor has no such state. */
static inline const char *slot_name(const halay_param *param, size_t slot) {
  if (slot == SLOT_MASTER) return param->dtype == HALAY_F32 ? NULL : "master";
  return algorithm_of(param)->state_slots[slot];
}

/* Whether this rank has a gradient for the tensor, apart from any in the accumulators. */
static inline bool has_grad(const halay_param *param) {
  const halay_optimizer *optimizer = param->optimizer;
  return !param->batch.lacks_grad && !optimizer->batch.has_joined &&
         (param->grad || !optimizer->layout.borrows_gradients);
}

static inline bool holds_all_state(const halay_optimizer *optimizer) {
  return optimizer->layout.holders.count == 1;
}

/* Whether several ranks hold each shard, so that its owner must send them the sum. */
static inline bool has_state_copies(const halay_optimizer *optimizer) {
  return optimizer->layout.holders.count < optimizer->context->topology->size;
}

/* Each rank of this communicator holds its own run of the shards, as first_shard_of gives them. */
static inline communicator *holders_comm(const halay_optimizer *optimizer) {
  const halay_context *context = optimizer->context;
  return optimizer->layout.holders.shards_within_host ? context->local.comm : context->comm;
}

static inline float max_grad_norm(const halay_optimizer *optimizer) {
  return (float)group_at(optimizer, 0)->values.hypers[HYPER_MAX_GRAD_NORM];
}

static inline float skip_grad_norm(const halay_optimizer *optimizer) {
  return (float)group_at(optimizer, 0)->values.hypers[HYPER_SKIP_GRAD_NORM];
}

/* Whether a bad gradient makes the next step count as skipped, instead of being an error. */
static inline bool clip_may_skip(const halay_optimizer *optimizer) {
  return skip_grad_norm(optimizer) > 0 || scaler_is_dynamic(&optimizer->scaler);
}

/* How many accumulators hold this rank's first `micro_batches`; see batch/gradients.c. */
static inline int accumulators_for(const halay_optimizer *optimizer, uint64_t micro_batches) {
  uint64_t first = optimizer->batch.first_micro_batch;
  return optimizer->layout.reproducible ? subtree_count(first, first + micro_batches)
                                        : micro_batches > 0;
}

static inline int used_accumulators(const halay_optimizer *optimizer) {
  return accumulators_for(optimizer, optimizer->batch.micro_batches);
}

/* Whether a step must see the whole gradient before it updates any of it. */
static inline bool needs_norm_pass(const halay_optimizer *optimizer) {
  return max_grad_norm(optimizer) > 0 || clip_may_skip(optimizer);
}

/* Runs a call check in which the ranks must also name the same optimizer. */
static inline halay_status optimizer_check_call(const halay_optimizer *optimizer, call_check mine) {
  mine.optimizer_number = optimizer->number;
  return check_call(optimizer->context->comm, &mine);
}

/* Fails unless everything added has been committed, and the context is usable. */
halay_status optimizer_check_ready(const halay_optimizer *optimizer, const char *call);
