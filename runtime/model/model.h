/* An optimizer's tensors and parameter groups. Nothing here depends on the number of ranks. */
#pragma once

#include "core/containers/list.h"
#include "runtime/optimizers/algorithm.h"

#include <halay/param.h>
#include <halay/schedule.h>

/* The host may have to take back as many steps as a GPU can be behind. */
enum { MAX_STEPS_TO_TAKE_BACK = 16 };

struct halay_group {
  halay_optimizer *optimizer;
  size_t index;
  const algorithm_descriptor *algorithm;
  group_values values;
  halay_schedule *schedule; /* may be NULL */
  double unused_lr;         /* a new rate that no step has used yet, or NaN */
  bool has_inherited_lr;    /* the rate is still the copy of group 0's that the group began with */
  /* The lr_before_change that recent steps used, by step number, in case they are taken back. */
  double used_corrections[MAX_STEPS_TO_TAKE_BACK];

  /* Written by runtime/step/. Tensors with the same update count, no_decay and no_adapt share one
   * set of coefficients in a step. */
  struct shared_coefficients {
    int64_t update_count;
    uint32_t index;
  } shared_coefficients[2][2];
};

typedef enum param_kind { PARAM_OWNED, PARAM_ADOPTED, PARAM_VARIABLE } param_kind;

/* The fields that every step reads come first, together. */
struct halay_param {
  halay_group *group;
  struct {
    int64_t count;
    uint32_t recent; /* a bit for each applied step that updated the tensor, the latest lowest */
  } updates;         /* written by runtime/step/ */
  struct {
    bool lacks_grad, is_accumulated, is_ready;
  } batch; /* written by runtime/step/batch/ */
  bool no_decay, no_adapt;

  halay_optimizer *optimizer;
  char *name;
  param_kind kind;
  halay_dtype dtype;
  int ndim;
  int64_t shape[HALAY_MAX_DIMS];
  size_t length;
  void *data, *grad;
  bool owns_data; /* a variable in Halay's memory */
  size_t index;   /* in model.params */
  size_t tensor;  /* in model.trained, which is also the order of the plan's tensors */
  struct {
    size_t section;
    bool is_written; /* outside a step, since the ranks last compared the tensor */
    float *written_state[STATE_SLOTS]; /* whole slots that the other ranks have yet to confirm */
  } layout;                            /* written by runtime/sharding/ */
};

/* Regular expressions that pick tensors by name. All zeros is an empty list. */
typedef struct pattern_list {
  struct pattern *items;
  size_t count;
  size_t checked_tensors; /* this many trained tensors have been searched for a first match */
  const char *name;
  bool is_from_preset;
} pattern_list;

typedef struct tensor_model {
  list params;      /* all tensors, in the order they were added and are committed */
  list trained;     /* those that are not variables */
  size_t committed; /* this many of `params` have been committed */
  list groups;
  list algorithms; /* those of the groups, each once */
  pattern_list no_decay, no_adapt;
  uint64_t
      assignment_digest; /* of each tensor's group, no_decay and no_adapt; 0 when out of date */
  void *params_by_name;  /* a tsearch tree */
  void *by_address;      /* a tsearch tree of the memory of the first `indexed_params` tensors */
  size_t indexed_params;
} tensor_model;
