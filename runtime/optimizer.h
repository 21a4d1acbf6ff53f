/* The inside of an optimizer, its groups and its tensors. */
#ifndef HALAY_RUNTIME_OPTIMIZER_H
#define HALAY_RUNTIME_OPTIMIZER_H

#include "collectives/comm/call_check.h"
#include "runtime/context.h"
#include "runtime/log_queue.h"
#include "runtime/model/patterns.h"
#include "runtime/optimizers/hyperparameters.h"
#include "runtime/sharding/section.h"
#include "runtime/step/workspace.h"

#include <halay/checkpoints.h>
#include <halay/loss_scale.h>
#include <halay/param.h>
#include <halay/schedule.h>

typedef struct shared_rule {
  int64_t update;
  uint32_t rule;
} shared_rule;

/* A step waits for the upload of RING_SLOTS steps before it, so a GPU is never further behind. */
enum { MAX_STEPS_TO_TAKE_BACK = 2 * RING_SLOTS };

struct halay_group {
  halay_optimizer *optimizer;
  size_t index;
  group_values values;
  halay_schedule *schedule; /* may be NULL */
  double unused_lr;         /* a new rate that no step has used yet, or NaN */
  /* Recent steps' lr_before_change, in case they are skipped. The count of steps is the index. */
  double spent_corrections[MAX_STEPS_TO_TAKE_BACK];
  bool has_inherited_lr; /* its rate is still the copy of group 0's that it began with */
  /* The latest rule made in this step, by no_decay and no_adapt; most tensors can share it. */
  shared_rule latest_rules[2][2];
};

typedef enum param_kind { PARAM_OWNED, PARAM_ADOPTED, PARAM_VARIABLE } param_kind;

struct halay_param {
  /* Every step reads these, so they come first, together. */
  halay_group *group;
  int64_t update_count;
  uint32_t recent_updates; /* a bit for each applied step that updated it, the latest lowest */
  bool has_grad, is_accumulated, is_ready, no_decay, no_adapt;
  bool is_written; /* outside a step, since the ranks last compared it */

  halay_optimizer *optimizer;
  char *name;
  param_kind kind;
  halay_dtype dtype;
  int ndim;
  int64_t shape[HALAY_MAX_DIMS];
  size_t length;
  void *data, *grad;
  bool owns_data; /* a variable in Halay's memory */
  bool is_committed;
  size_t index;                      /* among all tensors */
  size_t tensor, section;            /* a trained parameter's place in the plan */
  float *written_state[STATE_SLOTS]; /* whole slots that the other ranks have yet to confirm */
};

struct halay_optimizer {
  halay_context *context;
  uint32_t number; /* from 1, in order of creation */
  algorithm algorithm;
  bool replicated, reproducible;
  halay_compression compression;
  size_t bucket_bytes;
  stream_handle stream; /* orders all work on the tensors */
  list groups;
  pattern_list no_decay, no_adapt;

  list params;  /* all tensors, in the order they were added */
  list trained; /* those that are not variables */
  void *params_by_name;
  list by_address;       /* committed parameters, sorted by memory.c when it needs them */
  uint64_t roles_digest; /* of each parameter's group and flags; 0 when out of date */
  void *extents;         /* commit.c's tree of the memory of the first `indexed_params` tensors */
  size_t indexed_params;
  double committed_bytes; /* what this rank needs for the committed tensors */

  list sections;
  workspace work;

  int64_t steps, steps_taken; /* applied; and whether applied or not */
  halay_loss_scale loss_scale;
  int64_t skips_at_floor;
  list outfeeds;
  log_queue log_queue;
  halay_checkpoints *checkpoints; /* may be NULL */
  list checkpoint_parts;
  uint64_t micro_batches;
  bool needs_replica_check, has_sample_weight, has_ready_tensors;
  bool is_all_written;       /* as if every parameter had is_written */
  bool has_had_missing_grad; /* until then, steps need not look for one */
  double sample_weight;
  bool is_in_async_step;
  bool has_joined;       /* in a step that this rank takes after halay_join */
  bool has_joined_ranks; /* in the latest step, until halay_join ends */
  bool wants_to_stop, should_stop, stops_on_signal;
  unsigned signals_seen;

  halay_step_report report; /* of the latest step; all zeros before the first */
  bool has_unread_clip_result;

  kernel_non_finite non_finite; /* what the host has read of the kernels' record */
  step_and_tensor reported;     /* the latest that this rank has returned as an error */
};

static inline halay_group *group_at(const halay_optimizer *optimizer, size_t index) {
  return optimizer->groups.items[index];
}

static inline halay_param *trained_at(const halay_optimizer *optimizer, size_t tensor) {
  return optimizer->trained.items[tensor];
}

/* NULL if there is none. Tensors are committed in the order they were added. */
static inline halay_param *newest_param(const halay_optimizer *optimizer) {
  return optimizer->params.count > 0 ? optimizer->params.items[optimizer->params.count - 1] : NULL;
}

static inline bool is_all_committed(const halay_optimizer *optimizer) {
  return newest_param(optimizer) && newest_param(optimizer)->is_committed;
}

static inline section *section_at(const halay_optimizer *optimizer, size_t index) {
  return optimizer->sections.items[index];
}

static inline const allocator *device_of(const halay_optimizer *optimizer) {
  return optimizer->context->backend->device;
}

static inline bool has_slot(const halay_param *param, size_t slot) {
  if (slot == SLOT_MASTER) return param->dtype != HALAY_F32;
  return slot == SLOT_M || !is_sgd(param->optimizer->algorithm);
}

static inline bool holds_all_state(const halay_optimizer *optimizer) {
  return optimizer->replicated || optimizer->context->topology->size == 1;
}

static inline float max_grad_norm(const halay_optimizer *optimizer) {
  return (float)group_at(optimizer, 0)->values.hypers[HYPER_MAX_GRAD_NORM];
}

static inline bool may_skip(const halay_optimizer *optimizer) {
  return optimizer->loss_scale.mode == HALAY_SCALE_DYNAMIC;
}

/* Whether a step must see the whole gradient before it updates any of it. */
static inline bool needs_norm_pass(const halay_optimizer *optimizer) {
  return max_grad_norm(optimizer) > 0 || may_skip(optimizer);
}

/* `agree`, about this optimizer. */
static inline halay_status optimizer_check_call(const halay_optimizer *optimizer, call_check mine) {
  mine.subject = optimizer->number;
  return check_call(optimizer->context->comm, &mine);
}

/* Collective. Waits for the last save and the last steps, and returns any failure of theirs. */
halay_status optimizer_finish(halay_optimizer *optimizer);
/* Collective. Takes a halay_optimizer. */
void optimizer_free(void *item);

/* Fails unless everything added has been committed, and the context is usable. */
halay_status optimizer_check_ready(const halay_optimizer *optimizer, const char *call);

/* In step.c. A whole step, within a turn; `status` is that of the caller's checks. */
halay_status step_take(halay_optimizer *optimizer, halay_status status);

/* In groups.c. */
halay_status groups_init(halay_optimizer *optimizer, const preset *defaults);
void group_free(void *item);
halay_status groups_follow_schedules(halay_optimizer *optimizer);
halay_status groups_check(const halay_optimizer *optimizer);

/* In params.c. */
void params_free(halay_optimizer *optimizer);
size_t param_bytes(const halay_param *param);
/* Fails unless `param` is trained. */
halay_status param_check_trained(const halay_param *param, const char *call);

#endif
