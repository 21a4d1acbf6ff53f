/* A schedule gives the learning rate for step 0, 1, 2 and so on. It has no state, and the caller
 * owns it. docs/numerics.md has the formulas. */
#ifndef HALAY_SCHEDULE_H
#define HALAY_SCHEDULE_H

#include <halay/optimizer.h>

typedef struct halay_schedule halay_schedule;

HALAY_API halay_status halay_schedule_constant(double lr, halay_schedule **schedule);
HALAY_API halay_status halay_schedule_cosine(double lr, int64_t decay_steps,
                                             halay_schedule **schedule);
/* `values` has one entry more than `boundaries`. The step at a boundary gets the earlier value. */
HALAY_API halay_status halay_schedule_stepped(const int64_t *boundaries, size_t boundary_count,
                                              const double *values, halay_schedule **schedule);
HALAY_API halay_status halay_schedule_polynomial(double lr, double end_lr, double decay_steps,
                                                 double power, halay_schedule **schedule);
/* `rate` must depend only on the step, and `user` must outlive every copy of the schedule. */
HALAY_API halay_status halay_schedule_function(double (*rate)(void *user, int64_t step), void *user,
                                               halay_schedule **schedule);
/* NULL is ignored. */
HALAY_API void halay_schedule_destroy(halay_schedule *schedule);

/* These calls apply to the schedule as built so far, up to 8 times in all. `mode` is "shift", which
 * delays the schedule by the warm-up, or "mask", which keeps the schedule's timing. */
HALAY_API halay_status halay_schedule_add_warmup(halay_schedule *schedule, const char *mode,
                                                 int64_t steps);
HALAY_API halay_status halay_schedule_add_staircase(halay_schedule *schedule, int64_t steps);

HALAY_API halay_status halay_schedule_rate(const halay_schedule *schedule, int64_t step,
                                           double *lr);

/* Makes each step set "lr" to the schedule's rate for the number of steps applied so far, so a
 * skipped step does not count. Halay copies the schedule, and NULL removes it. The optimizer's call
 * sets all groups. While a group has a schedule, setting its "lr" gives HALAY_ERROR_ORDER. */
HALAY_API halay_status halay_optimizer_set_schedule(halay_optimizer *optimizer,
                                                    const halay_schedule *schedule);
HALAY_API halay_status halay_group_set_schedule(halay_group *group, const halay_schedule *schedule);

/* ---- Schedules that count in epochs. A field that the named schedule does not use is refused. */

typedef struct halay_schedule_config {
  size_t size;
  const char *name; /* const, cosine, stepped or polynomial */
  bool staircase;   /* the rate changes once an epoch */
  int64_t global_batch_size, updates_per_epoch;
  double factor;                         /* multiplies every rate; default: 1 */
  double initial_learning_rate;          /* for one sample; not for stepped */
  double epochs_to_total_decay;          /* for cosine and polynomial */
  double end_learning_rate_ratio, power; /* for polynomial */
  const double *boundaries, *values;     /* for stepped */
  size_t boundary_count, value_count;
  const char *warmup_mode; /* shift or mask; default: no warm-up */
  double warmup_epochs;

} halay_schedule_config;

#define HALAY_SCHEDULE_CONFIG_DEFAULTS .size = sizeof(halay_schedule_config)

HALAY_API halay_status halay_schedule_create(const halay_schedule_config *config,
                                             halay_schedule **schedule);
/* Creates such a schedule from a UTF-8 JSON file of up to 1 MiB. `global_batch_size` and
 * `updates_per_epoch` replace the file's values unless they are 0. A file that cannot be read as
 * JSON gives HALAY_ERROR_FILE, and a bad field gives HALAY_ERROR_ARGUMENT. */
HALAY_API halay_status halay_schedule_load(const char *path, int64_t global_batch_size,
                                           int64_t updates_per_epoch, halay_schedule **schedule);

#endif
