/* What the steps so far have done. */
#pragma once

#include "runtime/model/model.h"

typedef struct step_history {
  int64_t taken, applied;   /* a skipped step is taken but not applied */
  halay_step_report report; /* of the latest step; all zeros before the first */
  bool has_unread_clip_result;
  bool could_skip;       /* clip_may_skip, as it was in the latest step that ran its kernels */
  int spikes_in_a_row;   /* the latest steps that skip_grad_norm has skipped */
  bool has_joined_ranks; /* in the latest step, until halay_join returns */

  kernel_non_finite non_finite; /* what the host has read of the kernels' record */
  step_and_tensor reported;     /* the last record that this rank reported as an error */
} step_history;

static inline void set_update_count(halay_param *param, int64_t count) {
  param->updates.count = count;
}
