/* The learning-rate schedule and warm-up, which are one callback with different multipliers. */
#include "callbacks/callbacks.h"

#include "core/sized_struct.h"
#include "runtime/model/groups.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

static const double max_warmup_epochs = 1e15;

typedef struct rate_callback {
  rate_control *control;
  halay_lr_schedule_options options;
  double warmup_epochs, start_divisor; /* of a warm-up; a divisor of 0 means the number of ranks */
  bool verbose;
} rate_callback;

typedef struct position {
  int64_t epoch, batch;
} position;

static int64_t steps_per_epoch(const rate_callback *self, const halay_event *event) {
  return self->options.steps_per_epoch ? self->options.steps_per_epoch : event->steps_per_epoch;
}

static double multiplier(const rate_callback *self, const halay_event *event, position at) {
  const halay_lr_schedule_options *options = &self->options;
  double steps = (double)steps_per_epoch(self, event);
  double epoch = (double)at.epoch;
  if (self->warmup_epochs > 0) {
    double progress = (epoch + ((double)at.batch + 1) / steps) / self->warmup_epochs;
    double divisor = self->start_divisor > 0 ? self->start_divisor : self->control->first_ranks;
    return progress >= 1 ? 1 : (1 + (divisor - 1) * progress) / divisor;
  }
  if (options->every_batch) epoch += (double)at.batch / steps;
  if (options->multiplier) return options->multiplier(options->user, epoch);
  if (options->decay > 0) return pow(options->decay, epoch - (double)options->start_epoch);
  return options->constant;
}

/* A group's base rate is its rate when a rate callback first sees it. A group that is added in
 * mid-run with group 0's rate has inherited a scheduled rate, so it takes group 0's base. */
static halay_status record_base_rates(rate_control *control, const halay_optimizer *optimizer) {
  size_t groups = halay_optimizer_group_count(optimizer);
  if (groups == control->base_count) return HALAY_OK;
  double *bases = realloc(control->bases, groups * sizeof *bases);
  if (!bases) return OUT_OF_MEMORY("base rates");
  control->bases = bases;
  for (size_t i = control->base_count; i < groups; i++) {
    const halay_group *group = group_at(optimizer, i);
    bool follows = control->base_count > 0 && group->has_inherited_lr;
    bases[i] = follows ? bases[0] : group->values.hypers[HYPER_LR];
  }
  control->base_count = groups;
  return HALAY_OK;
}

static bool covers(const rate_callback *self, int64_t epoch) {
  return epoch >= self->options.start_epoch && epoch < self->options.end_epoch;
}

/* The combined effect of the rate callbacks that cover one epoch. A warm-up scales a schedule. */
typedef struct rate_change {
  double factor, initial_lr;
  bool is_corrected;
} rate_change;

static halay_status combine(const rate_control *control, const halay_event *event, position at,
                            rate_change *change) {
  *change = (rate_change){.factor = 1, .is_corrected = true};
  for (size_t i = 0; i < control->schedules.count; i++) {
    const rate_callback *one = control->schedules.items[i];
    if (!covers(one, at.epoch)) continue;
    double factor = multiplier(one, event, at);
    if (!(factor >= 0 && isfinite(factor)))
      return FAIL(HALAY_ERROR_ARGUMENT,
                  "the LR schedule's multiplier is %g in epoch %" PRId64 ", batch %" PRId64
                  ", but must be finite and not negative",
                  factor, at.epoch, at.batch);
    change->factor *= factor;
    change->initial_lr = fmax(change->initial_lr, one->options.initial_lr);
    change->is_corrected &= !one->options.no_momentum_correction;
  }
  return HALAY_OK;
}

static double base_of(const rate_control *control, const rate_change *change, size_t group) {
  const double *bases = control->bases;
  if (change->initial_lr == 0) return bases[group];
  return change->initial_lr * (bases[0] > 0 ? bases[group] / bases[0] : 1);
}

/* Fails if the callback's rate would be overridden by the group's schedule, or would overwrite a
 * rate that the program has just set. A rate that is set before the first step, or that equals the
 * base, is no conflict. */
static halay_status check_no_conflict(const rate_control *control, const rate_change *change,
                                      const halay_group *group, int64_t epoch) {
  double lr = group->values.hypers[HYPER_LR];
  if (group->schedule)
    return FAIL(HALAY_ERROR_ORDER,
                "in epoch %" PRId64 " both a rate callback and the schedule of group %zu set lr; "
                "use one or the other, as with halay_schedule_add_warmup",
                epoch, group->index);
  if (group->unused_lr != lr || group->optimizer->steps.taken == 0 ||
      lr == control->bases[group->index] || lr == base_of(control, change, group->index))
    return HALAY_OK;
  return FAIL(HALAY_ERROR_ORDER,
              "the lr of group %zu was set to %g, but in epoch %" PRId64
              " a rate callback would overwrite it before any step; give the callback an "
              "initial_lr or an end_epoch instead",
              group->index, lr, epoch);
}

/* With `is_restoring`, a group that has since been given a schedule is simply skipped. */
static halay_status set_rates(const rate_control *control, const halay_event *event, position at,
                              bool is_restoring) {
  rate_change change;
  TRY(combine(control, event, at, &change));
  for (size_t i = 0; i < control->base_count && !is_restoring; i++)
    TRY(check_no_conflict(control, &change, group_at(event->optimizer, i), at.epoch));
  for (size_t i = 0; i < control->base_count; i++) {
    halay_group *group = group_at(event->optimizer, i);
    double lr = base_of(control, &change, i) * change.factor;
    if (group->schedule) continue;
    TRY(change.is_corrected && !is_restoring ? halay_group_set_lr_corrected(group, lr)
                                             : halay_group_set(group, "lr", lr));
    group_mark_lr_used(group);
  }
  return HALAY_OK;
}

/* Finds the last batch before this one in which the callback would have set the rate, if there is
 * one. */
static bool previous_action(const rate_callback *self, const halay_event *event, position *at) {
  at->epoch = event->batch > 0 ? event->epoch : event->epoch - 1;
  if (at->epoch >= self->options.end_epoch) at->epoch = self->options.end_epoch - 1;
  int64_t batches = event->steps_per_epoch ? event->steps_per_epoch : steps_per_epoch(self, event);
  at->batch = at->epoch == event->epoch ? event->batch - 1 : batches - 1;
  if (!self->options.every_batch) at->batch = 0;
  return covers(self, at->epoch);
}

/* A run that starts past its first batch gets the rate that an uninterrupted run would have. */
static halay_status restore_skipped_rate(const rate_control *control, const halay_event *event) {
  position latest = {.epoch = -1};
  for (size_t i = 0; i < control->schedules.count; i++) {
    position at;
    if (previous_action(control->schedules.items[i], event, &at) &&
        (at.epoch > latest.epoch || (at.epoch == latest.epoch && at.batch > latest.batch)))
      latest = at;
  }
  return latest.epoch >= 0 ? set_rates(control, event, latest, true) : HALAY_OK;
}

static halay_status begin_batch(const rate_callback *self, const halay_event *event) {
  TRY(record_base_rates(self->control, event->optimizer));
  if (!self->control->has_seen_a_batch) TRY(restore_skipped_rate(self->control, event));
  self->control->has_seen_a_batch = true;
  if (!covers(self, event->epoch) || (event->batch > 0 && !self->options.every_batch))
    return HALAY_OK;
  return set_rates(self->control, event, (position){event->epoch, event->batch}, false);
}

static halay_status end_epoch(const rate_callback *self, const halay_event *event) {
  double lr = 0;
  TRY(halay_optimizer_get(event->optimizer, "lr", &lr));
  if (self->verbose && event->epoch == self->options.end_epoch - 1)
    LOG_ONCE(event->context, HALAY_LOG_INFO,
             "the warm-up ended after %" PRId64 " epoch(s), at learning rate %g", event->epoch + 1,
             lr);
  return halay_logs_set(event->logs, "lr", lr);
}

static halay_status begin_training(const rate_callback *self, const halay_event *event) {
  if (self->options.every_batch && steps_per_epoch(self, event) == 0)
    return FAIL(
        HALAY_ERROR_ARGUMENT,
        "the LR %s needs the length of an epoch: give it steps_per_epoch, or give "
        "halay_on_train_begin steps_per_epoch, or a batch_size and at least that many samples",
        self->warmup_epochs > 0 ? "warm-up" : "schedule");
  return HALAY_OK;
}

static halay_status on_event(void *user, const halay_event *event) {
  switch (event->hook) {
  case HALAY_TRAIN_BEGIN: return begin_training(user, event);
  case HALAY_BATCH_BEGIN: return begin_batch(user, event);
  case HALAY_EPOCH_END: return end_epoch(user, event);
  default: return HALAY_OK;
  }
}

static halay_status check_range(const char *field, double value, double lowest, double highest) {
  if (value >= lowest && value <= highest) return HALAY_OK;
  if (value >= lowest && isfinite(value))
    return FAIL(HALAY_ERROR_ARGUMENT, "%s is %g, but must be at most %g", field, value, highest);
  return FAIL(HALAY_ERROR_ARGUMENT, "%s is %g, but must be finite and at least %g", field, value,
              lowest);
}

static halay_status check_overlap(const rate_callback *self, const rate_callback *other) {
  int64_t epoch = self->options.start_epoch;
  if (other->options.start_epoch > epoch) epoch = other->options.start_epoch;
  if (!covers(self, epoch) || !covers(other, epoch)) return HALAY_OK;
  if ((self->warmup_epochs > 0) == (other->warmup_epochs > 0))
    return FAIL(HALAY_ERROR_ARGUMENT, "two LR %s would set the rate in epoch %" PRId64 "; %s",
                self->warmup_epochs > 0 ? "warm-ups" : "schedules", epoch,
                self->warmup_epochs > 0 ? "keep one"
                                        : "keep them apart with start_epoch and end_epoch");
  double rates[] = {other->options.initial_lr, self->options.initial_lr};
  if (rates[0] == 0 || rates[1] == 0 || rates[0] == rates[1]) return HALAY_OK;
  return FAIL(HALAY_ERROR_ARGUMENT,
              "the LR warm-up and a schedule share epoch %" PRId64
              ", so they need the same initial_lr, not %g and %g",
              epoch, rates[0], rates[1]);
}

static halay_status add_schedule(halay_callbacks *callbacks, rate_callback made) {
  TRY(check_range("initial_lr", made.options.initial_lr, 0, FLT_MAX));
  TRY(check_range("steps_per_epoch", (double)made.options.steps_per_epoch, 0, DBL_MAX));
  made.control = &callbacks->rates;
  for (size_t i = 0; i < made.control->schedules.count; i++)
    TRY(check_overlap(&made, made.control->schedules.items[i]));
  TRY(list_reserve(&made.control->schedules));
  void *copy = NULL;
  TRY(callbacks_add_builtin(callbacks, on_event, &made, sizeof made, &copy));
  return list_append(&made.control->schedules, copy);
}

halay_status halay_callbacks_add_lr_schedule(halay_callbacks *callbacks,
                                             const halay_lr_schedule_options *options) {
  REQUIRE(callbacks);
  halay_lr_schedule_options given;
  TRY(sized_struct_read("halay_lr_schedule_options", options, &given, sizeof given));
  TRY(check_range("constant", given.constant, 0, DBL_MAX));
  TRY(check_range("decay", given.decay, 0, DBL_MAX));
  TRY(check_range("start_epoch", (double)given.start_epoch, 0, DBL_MAX));
  if ((given.multiplier != NULL) + (given.constant > 0) + (given.decay > 0) != 1)
    return FAIL(HALAY_ERROR_ARGUMENT,
                "an LR schedule needs exactly one of multiplier, constant and decay");
  if (given.end_epoch == 0) given.end_epoch = INT64_MAX;
  TRY(check_range("end_epoch", (double)given.end_epoch, (double)given.start_epoch, DBL_MAX));
  if (given.constant > 0) given.every_batch = false;
  return add_schedule(callbacks, (rate_callback){.options = given});
}

halay_status halay_callbacks_add_lr_warmup(halay_callbacks *callbacks, double epochs,
                                           const halay_lr_warmup_options *options) {
  REQUIRE(callbacks);
  halay_lr_warmup_options given;
  TRY(sized_struct_read("halay_lr_warmup_options", options, &given, sizeof given));
  TRY(check_range("epochs", epochs, 0, max_warmup_epochs));
  if (given.start_divisor != 0) TRY(check_range("start_divisor", given.start_divisor, 1, DBL_MAX));
  return add_schedule(
      callbacks, (rate_callback){.options = {.initial_lr = given.initial_lr,
                                             .end_epoch = (int64_t)ceil(epochs),
                                             .every_batch = epochs > 0,
                                             .no_momentum_correction = given.no_momentum_correction,
                                             .steps_per_epoch = given.steps_per_epoch},
                                 .warmup_epochs = epochs,
                                 .start_divisor = given.start_divisor,
                                 .verbose = given.verbose});
}
