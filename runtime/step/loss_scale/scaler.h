/* The loss scale of mixed-precision training, as in PyTorch's GradScaler. */
#pragma once

#include "core/status.h"

#include <halay/loss_scale.h>

typedef struct loss_scaler {
  halay_loss_scale current;
  int64_t skips_at_floor; /* steps skipped in a row with the scale at min_scale */
} loss_scaler;

extern const char *const loss_scale_mode_names[HALAY_SCALE_DYNAMIC + 1];

/* Checks the caller's struct, which may be NULL, and fills in its defaults. */
halay_status loss_scale_read(const halay_loss_scale *given, halay_loss_scale *result);
/* Fails unless the value is a normal, positive float32. */
halay_status loss_scale_check_value(const char *field, double value);

/* The product of the two is 1 / scale, and neither loses bits as a float32. */
typedef struct scale_factors {
  double power_of_two, rest;
} scale_factors;

scale_factors loss_scale_factors(double scale);

loss_scaler scaler_without_scaling(void);
/* Grows or shrinks a dynamic scale after a step. */
void scaler_count_step(loss_scaler *self, bool overflows);

static inline void scaler_restore(loss_scaler *self, loss_scaler saved) { *self = saved; }

static inline bool scaler_is_dynamic(const loss_scaler *self) {
  return self->current.mode == HALAY_SCALE_DYNAMIC;
}

/* Whether an overflow is an error instead of a skip, after `more` further skipped steps. */
static inline bool scaler_is_out_of_skips(const loss_scaler *self, int more) {
  return scaler_is_dynamic(self) && self->skips_at_floor + more >= self->current.max_skips;
}
