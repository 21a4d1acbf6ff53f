#include "runtime/optimizers/schedules/schedule.h"

#include "core/names.h"
#include "core/util.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_WRAPPERS = 8, MAX_BOUNDARIES = 1 << 20 };

typedef enum curve { COSINE, STEPPED, POLYNOMIAL, FUNCTION } curve;
typedef enum wrapper_kind { SHIFT, MASK, STAIRCASE } wrapper_kind;

typedef struct lr_interval {
  int64_t last_step;
  double lr;
} lr_interval;

struct halay_schedule {
  int references;
  curve curve;
  double lr, end_lr, decay_steps, power;
  double (*function)(void *user, int64_t step);
  void *user;
  struct {
    wrapper_kind kind;
    int64_t steps;
  } wrappers[MAX_WRAPPERS]; /* innermost first */
  int wrapper_count;
  size_t interval_count;
  lr_interval intervals[];
};

static halay_status create(const halay_schedule *initial, halay_schedule **schedule) {
  *schedule = malloc(sizeof *initial + initial->interval_count * sizeof(lr_interval));
  if (!*schedule) return OUT_OF_MEMORY("a schedule");
  **schedule = *initial;
  (*schedule)->references = 1;
  return HALAY_OK;
}

halay_status schedule_copy(const halay_schedule *self, halay_schedule **copy) {
  *copy = NULL;
  if (!self) return HALAY_OK;
  TRY(create(self, copy));
  memcpy((*copy)->intervals, self->intervals, self->interval_count * sizeof(lr_interval));
  return HALAY_OK;
}

halay_schedule *schedule_share(halay_schedule *self) {
  if (self) self->references++;
  return self;
}

void halay_schedule_destroy(halay_schedule *schedule) {
  if (schedule && --schedule->references == 0) free(schedule);
}

halay_status schedule_check(const char *field, double value, double least) {
  if (value >= least && value <= FLT_MAX) return HALAY_OK;
  if (value >= least && isfinite(value))
    return FAIL(HALAY_ERROR_ARGUMENT, "%s is %g, but must be within float32's range", field, value);
  if (least == DBL_MIN)
    return FAIL(HALAY_ERROR_ARGUMENT, "%s is %g, but must be finite and above 0", field, value);
  return FAIL(HALAY_ERROR_ARGUMENT, "%s is %g, but must be finite and at least %g", field, value,
              least);
}

halay_status halay_schedule_constant(double lr, halay_schedule **schedule) {
  REQUIRE(schedule);
  *schedule = NULL;
  TRY(schedule_check("lr", lr, 0));
  return halay_schedule_stepped(NULL, 0, &lr, schedule);
}

halay_status halay_schedule_cosine(double lr, int64_t decay_steps, halay_schedule **schedule) {
  REQUIRE(schedule);
  *schedule = NULL;
  TRY(schedule_check("lr", lr, 0));
  TRY(schedule_check("decay_steps", (double)decay_steps, 1));
  return create(&(halay_schedule){.curve = COSINE, .lr = lr, .decay_steps = (double)decay_steps},
                schedule);
}

halay_status halay_schedule_stepped(const int64_t *boundaries, size_t boundary_count,
                                    const double *values, halay_schedule **schedule) {
  REQUIRE(schedule);
  *schedule = NULL;
  REQUIRE(values);
  if (boundary_count > 0) REQUIRE(boundaries);
  if (boundary_count > MAX_BOUNDARIES)
    return FAIL(HALAY_ERROR_ARGUMENT, "there are %zu boundaries, but may be %d", boundary_count,
                MAX_BOUNDARIES);
  for (size_t i = 0; i <= boundary_count; i++)
    TRY(schedule_check("an entry of values", values[i], 0));
  for (size_t i = 1; i < boundary_count; i++)
    if (boundaries[i] < boundaries[i - 1])
      return FAIL(HALAY_ERROR_ARGUMENT,
                  "boundaries must not fall, but entry %zu is below the one before", i);
  TRY(create(&(halay_schedule){.curve = STEPPED, .interval_count = boundary_count + 1}, schedule));
  for (size_t i = 0; i <= boundary_count; i++)
    (*schedule)->intervals[i] =
        (lr_interval){i < boundary_count ? boundaries[i] : INT64_MAX, values[i]};
  return HALAY_OK;
}

halay_status halay_schedule_polynomial(double lr, double end_lr, double decay_steps, double power,
                                       halay_schedule **schedule) {
  REQUIRE(schedule);
  *schedule = NULL;
  TRY(schedule_check("lr", lr, 0));
  TRY(schedule_check("end_lr", end_lr, 0));
  TRY(schedule_check("decay_steps", decay_steps, DBL_MIN));
  TRY(schedule_check("power", power, 0));
  return create(&(halay_schedule){.curve = POLYNOMIAL,
                                  .lr = lr,
                                  .end_lr = end_lr,
                                  .decay_steps = decay_steps,
                                  .power = power},
                schedule);
}

halay_status halay_schedule_function(double (*rate)(void *user, int64_t step), void *user,
                                     halay_schedule **schedule) {
  REQUIRE(schedule);
  *schedule = NULL;
  REQUIRE(rate);
  return create(&(halay_schedule){.curve = FUNCTION, .function = rate, .user = user}, schedule);
}

static halay_status wrap(halay_schedule *self, wrapper_kind kind, int64_t steps) {
  if (self->wrapper_count == MAX_WRAPPERS)
    return FAIL(HALAY_ERROR_ARGUMENT, "a schedule may have at most %d warm-ups and staircases",
                MAX_WRAPPERS);
  self->wrappers[self->wrapper_count].kind = kind;
  self->wrappers[self->wrapper_count++].steps = steps;
  return HALAY_OK;
}

halay_status halay_schedule_add_warmup(halay_schedule *schedule, const char *mode, int64_t steps) {
  static const char *const modes[] = {[SHIFT] = "shift", [MASK] = "mask"};
  REQUIRE(schedule);
  size_t kind = 0;
  TRY(names_find("warmup_mode", mode, modes, LENGTH(modes), &kind));
  TRY(schedule_check("the warm-up's steps", (double)steps, 0));
  return wrap(schedule, (wrapper_kind)kind, steps);
}

halay_status halay_schedule_add_staircase(halay_schedule *schedule, int64_t steps) {
  REQUIRE(schedule);
  TRY(schedule_check("the staircase's steps", (double)steps, 1));
  return wrap(schedule, STAIRCASE, steps);
}

static double curve_at(const halay_schedule *self, int64_t step) {
  if (self->curve == FUNCTION) return self->function(self->user, step);
  if (self->curve == STEPPED) {
    const lr_interval *one = self->intervals;
    while (one->last_step < step) one++;
    return one->lr;
  }
  double progress = fmin((double)step / self->decay_steps, 1);
  if (self->curve == COSINE) return self->lr * (1 + cos(M_PI * progress)) / 2;
  return self->end_lr + (self->lr - self->end_lr) * pow(1 - progress, self->power);
}

halay_status halay_schedule_rate(const halay_schedule *schedule, int64_t step, double *lr) {
  REQUIRE(schedule);
  REQUIRE(lr);
  TRY(schedule_check("the step", (double)step, 0));
  double factor = 1;
  int64_t inner = step;
  for (int i = schedule->wrapper_count; i-- > 0;) {
    wrapper_kind kind = schedule->wrappers[i].kind;
    int64_t steps = schedule->wrappers[i].steps;
    if (kind != STAIRCASE && inner < steps) factor *= ((double)inner + 1) / ((double)steps + 1);
    if (kind == SHIFT) inner = inner < steps ? 0 : inner - steps;
    if (kind == STAIRCASE) inner -= inner % steps;
  }
  double rate = curve_at(schedule, inner) * factor;
  if (schedule_check("its rate", rate, 0) != HALAY_OK)
    return FAIL(HALAY_ERROR_ARGUMENT, "the schedule at step %" PRId64 ": %s", step,
                halay_last_error());
  *lr = rate;
  return HALAY_OK;
}
