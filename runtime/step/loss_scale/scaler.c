#include "runtime/step/loss_scale/scaler.h"

#include "core/sized_struct.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>

static const halay_loss_scale no_loss_scale = {HALAY_LOSS_SCALE_DEFAULTS,
                                               .scale = 1,
                                               .period = 2000,
                                               .factor = 2,
                                               .min_scale = 1,
                                               .max_skips = 10};
const char *const loss_scale_mode_names[] = {"none", "static", "dynamic"};

static const double default_dynamic_scale = 32768;

halay_status loss_scale_check_value(const char *field, double value) {
  /* The greatest float32, written with few digits, is a little more as a double. */
  if (value >= FLT_MIN && value < 0x1.ffffffp127) return HALAY_OK;
  return FAIL(HALAY_ERROR_ARGUMENT, "%s is %g, but must be from %g to %g", field, value, FLT_MIN,
              FLT_MAX);
}

static halay_status check(const halay_loss_scale *self) {
  if ((unsigned)self->mode > HALAY_SCALE_DYNAMIC)
    return FAIL(HALAY_ERROR_ARGUMENT,
                "halay_loss_scale.mode is %d, but must be HALAY_SCALE_NONE, HALAY_SCALE_STATIC or "
                "HALAY_SCALE_DYNAMIC",
                (int)self->mode);
  if (self->mode == HALAY_SCALE_NONE && self->scale != 1)
    return FAIL(HALAY_ERROR_ARGUMENT,
                "halay_loss_scale.scale is %g, so its mode must be HALAY_SCALE_STATIC or "
                "HALAY_SCALE_DYNAMIC",
                self->scale);
  TRY(loss_scale_check_value("halay_loss_scale.scale", self->scale));
  TRY(loss_scale_check_value("halay_loss_scale.min_scale", self->min_scale));
  if (!(self->factor >= 1 && self->factor <= FLT_MAX))
    return FAIL(HALAY_ERROR_ARGUMENT,
                "halay_loss_scale.factor is %g, but must be finite and at least 1", self->factor);
  if (self->period < 0 || self->max_skips < 0)
    return FAIL(HALAY_ERROR_ARGUMENT, "halay_loss_scale.%s is negative",
                self->period < 0 ? "period" : "max_skips");
  if (self->counter < 0 || self->counter >= self->period)
    return FAIL(HALAY_ERROR_ARGUMENT,
                "halay_loss_scale.counter is %" PRId64
                ", but must be at least 0 and below the period, %" PRId64,
                self->counter, self->period);
  return HALAY_OK;
}

halay_status loss_scale_read(const halay_loss_scale *given, halay_loss_scale *result) {
  halay_loss_scale read;
  TRY(sized_struct_read("halay_loss_scale", given, &read, sizeof read));
  read.size = sizeof read;
  if (read.scale == 0 && read.mode != HALAY_SCALE_STATIC)
    read.scale = read.mode == HALAY_SCALE_DYNAMIC ? default_dynamic_scale : 1;
  if (read.period == 0) read.period = no_loss_scale.period;
  if (read.factor == 0) read.factor = no_loss_scale.factor;
  if (read.min_scale == 0) read.min_scale = no_loss_scale.min_scale;
  if (read.max_skips == 0) read.max_skips = no_loss_scale.max_skips;
  TRY(check(&read));
  read.scale = (float)read.scale;
  read.min_scale = (float)read.min_scale;
  *result = read;
  return HALAY_OK;
}

static void loss_scale_advance(halay_loss_scale *self, bool is_finite) {
  if (self->mode != HALAY_SCALE_DYNAMIC) return;
  if (is_finite && ++self->counter < self->period) return;
  float scale = (float)self->scale;
  float grown = scale * (float)self->factor;
  self->counter = 0;
  if (!is_finite)
    self->scale = fmaxf((float)self->min_scale, scale / (float)self->factor);
  else if (isfinite(grown))
    self->scale = grown;
}

scale_factors loss_scale_factors(double scale) {
  double power_of_two = ldexp(1, -ilogb(scale));
  return (scale_factors){power_of_two, 1 / (scale * power_of_two)};
}

halay_status halay_loss_scale_adjust(halay_loss_scale *scale, bool is_finite) {
  REQUIRE(scale);
  halay_loss_scale read;
  TRY(loss_scale_read(scale, &read));
  loss_scale_advance(&read, is_finite);
  sized_struct_write(scale, &read, sizeof read);
  return HALAY_OK;
}

loss_scaler scaler_without_scaling(void) { return (loss_scaler){no_loss_scale, 0}; }

void scaler_count_step(loss_scaler *self, bool overflows) {
  bool is_at_floor = self->current.scale <= self->current.min_scale;
  self->skips_at_floor = overflows && is_at_floor ? self->skips_at_floor + 1 : 0;
  loss_scale_advance(&self->current, !overflows);
}
