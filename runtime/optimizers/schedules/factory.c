#include "runtime/optimizers/schedules/factory.h"

#include "core/names.h"
#include "core/sized_struct.h"
#include "core/util.h"
#include "runtime/optimizers/schedules/schedule.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>

typedef enum kind { CONSTANT, COSINE, STEPPED, POLYNOMIAL } kind;

static const double max_steps = 1e18;

static halay_status need(const halay_schedule_config *config, const char *field, double value,
                         double least) {
  if (!isnan(value)) return schedule_check(field, value, least);
  return FAIL(HALAY_ERROR_ARGUMENT, "this %s schedule needs %s", config->name, field);
}

static halay_status need_count(const halay_schedule_config *config, const char *field,
                               int64_t value) {
  return need(config, field, value == 0 ? NAN : (double)value, 1);
}

/* Rounds down the product, which is computed in double. */
static halay_status steps_of(const halay_schedule_config *config, const char *field, double epochs,
                             int64_t *steps) {
  TRY(need(config, field, epochs, 0));
  TRY(need_count(config, "updates_per_epoch", config->updates_per_epoch));
  *steps = (int64_t)fmin(epochs * (double)config->updates_per_epoch, max_steps);
  return HALAY_OK;
}

static halay_status fill_stepped(const halay_schedule_config *config, int64_t *boundaries,
                                 double *values, halay_schedule **schedule) {
  for (size_t i = 0; i < config->boundary_count; i++)
    TRY(steps_of(config, "an entry of boundaries", config->boundaries[i], &boundaries[i]));
  for (size_t i = 0; i < config->value_count; i++) {
    TRY(schedule_check("an entry of values", config->values[i], 0));
    values[i] = config->values[i] * config->factor;
    TRY(schedule_check("an entry of values times factor", values[i], 0));
  }
  return halay_schedule_stepped(boundaries, config->boundary_count, values, schedule);
}

static halay_status make_stepped(const halay_schedule_config *config, halay_schedule **schedule) {
  if (!config->values || (config->boundary_count > 0 && !config->boundaries))
    return need(config, config->values ? "boundaries" : "values", NAN, 0);
  if (config->value_count == 0 || config->value_count - 1 != config->boundary_count)
    return FAIL(HALAY_ERROR_ARGUMENT,
                "there are %zu values, but %zu boundaries need one more than that",
                config->value_count, config->boundary_count);
  int64_t *boundaries = calloc(config->value_count, sizeof *boundaries);
  double *values = calloc(config->value_count, sizeof *values);
  halay_status status = boundaries && values ? fill_stepped(config, boundaries, values, schedule)
                                             : OUT_OF_MEMORY("a schedule");
  free(boundaries);
  free(values);
  return status;
}

/* Zero counts as not given, since that is the value of a field that a struct's initializer leaves
 * out. */
static bool is_given(double value) { return value != 0 && !isnan(value); }

static halay_status check_all_are_used(const halay_schedule_config *config, size_t which) {
  const struct {
    const char *name;
    bool is_given, is_used;
  } params[] = {
      {"initial_learning_rate", is_given(config->initial_learning_rate), which != STEPPED},
      {"epochs_to_total_decay", is_given(config->epochs_to_total_decay),
       which == COSINE || which == POLYNOMIAL},
      {"end_learning_rate_ratio", is_given(config->end_learning_rate_ratio), which == POLYNOMIAL},
      {"power", is_given(config->power), which == POLYNOMIAL},
      {"boundaries", config->boundary_count > 0, which == STEPPED},
      {"values", config->value_count > 0, which == STEPPED}};
  for (size_t i = 0; i < LENGTH(params); i++)
    if (params[i].is_given && !params[i].is_used)
      return FAIL(HALAY_ERROR_ARGUMENT, "a %s schedule has no use for %s; remove it", config->name,
                  params[i].name);
  return HALAY_OK;
}

static halay_status make_curve(const halay_schedule_config *config, halay_schedule **schedule) {
  static const char *const names[] = {"const", "cosine", "stepped", "polynomial"};
  size_t which = 0;
  if (!config->name)
    return FAIL(HALAY_ERROR_ARGUMENT,
                "the schedule needs a name: const, cosine, stepped or polynomial");
  TRY(names_find("schedule name", config->name, names, LENGTH(names), &which));
  TRY(check_all_are_used(config, which));
  TRY(schedule_check("factor", config->factor, DBL_MIN));
  if (which == STEPPED) return make_stepped(config, schedule);

  TRY(need(config, "initial_learning_rate", config->initial_learning_rate, 0));
  TRY(need_count(config, "global_batch_size", config->global_batch_size));
  double lr = config->initial_learning_rate * (double)config->global_batch_size * config->factor;
  TRY(schedule_check("initial_learning_rate times global_batch_size times factor", lr, 0));
  if (which == CONSTANT) return halay_schedule_constant(lr, schedule);

  int64_t steps = 0;
  double epochs = config->epochs_to_total_decay;
  TRY(steps_of(config, "epochs_to_total_decay", epochs, &steps));
  if (which == COSINE ? steps == 0 : epochs == 0)
    return FAIL(HALAY_ERROR_ARGUMENT, "epochs_to_total_decay is %g, which is less than one update",
                epochs);
  if (which == COSINE) return halay_schedule_cosine(lr, steps, schedule);

  TRY(need(config, "end_learning_rate_ratio", config->end_learning_rate_ratio, 0));
  TRY(need(config, "power", config->power, 0));
  double end_lr = lr * config->end_learning_rate_ratio;
  double decay_steps = epochs * (double)config->updates_per_epoch;
  TRY(schedule_check("the first rate times end_learning_rate_ratio", end_lr, 0));
  TRY(schedule_check("epochs_to_total_decay times updates_per_epoch", decay_steps, DBL_MIN));
  return halay_schedule_polynomial(lr, end_lr, decay_steps, config->power, schedule);
}

static halay_status add_wrappers(const halay_schedule_config *config, halay_schedule *schedule) {
  if (config->warmup_mode || is_given(config->warmup_epochs)) {
    int64_t steps = 0;
    if (!config->warmup_mode)
      return FAIL(HALAY_ERROR_ARGUMENT, "the warm-up needs warmup_mode: shift or mask");
    if (isnan(config->warmup_epochs))
      return FAIL(HALAY_ERROR_ARGUMENT, "the warm-up needs warmup_epochs");
    TRY(steps_of(config, "warmup_epochs", config->warmup_epochs, &steps));
    TRY(halay_schedule_add_warmup(schedule, config->warmup_mode, steps));
  }
  if (!config->staircase) return HALAY_OK;
  TRY(need_count(config, "updates_per_epoch", config->updates_per_epoch));
  return halay_schedule_add_staircase(schedule, config->updates_per_epoch);
}

halay_status schedule_from_config(const halay_schedule_config *config, halay_schedule **schedule) {
  TRY(make_curve(config, schedule));
  halay_status status = add_wrappers(config, *schedule);
  if (status == HALAY_OK) return HALAY_OK;
  halay_schedule_destroy(*schedule);
  *schedule = NULL;
  return status;
}

halay_status halay_schedule_create(const halay_schedule_config *config, halay_schedule **schedule) {
  REQUIRE(schedule);
  *schedule = NULL;
  REQUIRE(config);
  halay_schedule_config given;
  TRY(sized_struct_read("halay_schedule_config", config, &given, sizeof given));
  if (given.factor == 0) given.factor = 1;
  if (given.initial_learning_rate == 0) given.initial_learning_rate = NAN;
  if (given.epochs_to_total_decay == 0) given.epochs_to_total_decay = NAN;
  if (given.power == 0) given.power = NAN;
  return schedule_from_config(&given, schedule);
}
