#ifndef HALAY_RUNTIME_STEP_LOSS_SCALE_H
#define HALAY_RUNTIME_STEP_LOSS_SCALE_H

#include "runtime/optimizer.h"

extern const halay_loss_scale no_loss_scale;
extern const char *const loss_scale_mode_names[HALAY_SCALE_DYNAMIC + 1];

/* Checks the caller's struct, which may be NULL, and fills in its defaults. */
halay_status loss_scale_read(const halay_loss_scale *given, halay_loss_scale *result);
/* Fails unless it is a normal, positive float32. */
halay_status loss_scale_check_value(const char *field, double value);
void loss_scale_advance(halay_loss_scale *self, bool is_finite);

/* Their product is 1 / scale, and neither loses bits as a float32. */
typedef struct scale_factors {
  double power_of_two, rest;
} scale_factors;

scale_factors loss_scale_factors(double scale);

/* Whether an overflow in the next step is an error; and whether it may be, once the latest is
 * judged. */
static inline bool loss_scale_is_last_chance(const halay_optimizer *optimizer) {
  return may_skip(optimizer) && optimizer->skips_at_floor >= optimizer->loss_scale.max_skips;
}
static inline bool loss_scale_nears_last_chance(const halay_optimizer *optimizer) {
  return may_skip(optimizer) && optimizer->skips_at_floor + 1 >= optimizer->loss_scale.max_skips;
}

#endif
