/* The hooks, and the learning-rate callbacks where they differ from Horovod's on purpose. */
#include "tests/support/job.h"

#include <stdio.h>

enum { BATCHES = 4, EPOCHS = 6, STEPS = BATCHES * EPOCHS };

typedef struct loop {
  halay_optimizer *optimizer;
  halay_callbacks *callbacks;
  halay_step_report reports[STEPS];
} loop;

static loop loop_create(const char *optimizer, double lr) {
  loop self = {.optimizer = one_tensor(optimizer, 1)};
  OK(halay_optimizer_set(self.optimizer, "lr", lr));
  OK(halay_optimizer_set(self.optimizer, "momentum", 0.9));
  OK(halay_callbacks_create(self.optimizer, &self.callbacks));
  return self;
}

static void add_warmup(const loop *self, double epochs, halay_lr_warmup_options options) {
  options.size = sizeof options;
  OK(halay_callbacks_add_lr_warmup(self->callbacks, epochs, &options));
}

static halay_status add_schedule(const loop *self, halay_lr_schedule_options options) {
  options.size = sizeof options;
  return halay_callbacks_add_lr_schedule(self->callbacks, &options);
}

/* Trains from step `first` to the end, and destroys the callbacks. */
static void loop_run(loop *self, int first) {
  OK(halay_on_train_begin(self->callbacks,
                          &(halay_loop){HALAY_LOOP_DEFAULTS, .steps_per_epoch = BATCHES}));
  for (int step = first; step < STEPS; step++) {
    if (step == first || step % BATCHES == 0)
      OK(halay_on_epoch_begin(self->callbacks, step / BATCHES));
    OK(halay_on_batch_begin(self->callbacks, step % BATCHES));
    grads_of(self->optimizer, "w")[0] = (float)(step % 3) - 0.5F;
    self->reports[step].size = sizeof(halay_step_report);
    OK(halay_step(self->optimizer, &self->reports[step]));
    OK(halay_on_batch_end(self->callbacks, NULL));
    if (step % BATCHES == BATCHES - 1) OK(halay_on_epoch_end(self->callbacks, NULL));
  }
  OK(halay_on_train_end(self->callbacks, NULL));
  halay_callbacks_destroy(self->callbacks);
}

TEST(the_default_warmup_starts_from_one_ranks_share) {
  loop run = loop_create("sgd", 0.4);
  OK(halay_callbacks_add_lr_warmup(run.callbacks, 5, NULL));
  loop_run(&run, 0);
  NEAR(run.reports[0].lr, 0.4 * (1 + (ranks - 1) / 20.0) / ranks, 1e-15);
  NEAR(run.reports[19].lr, 0.4, 0);
}

TEST(a_warmup_never_passes_the_base_rate) {
  for (int fractional = 0; fractional < 2; fractional++) {
    loop run = loop_create("sgd", 0.4);
    add_warmup(
        &run, fractional ? 1.5 : 1,
        (halay_lr_warmup_options){.start_divisor = 4, .steps_per_epoch = fractional ? 0 : 2});
    loop_run(&run, 0);
    assert_true(run.reports[0].lr < 0.4);
    for (int step = 5; step < STEPS; step++) NEAR(run.reports[step].lr, 0.4, 0);
  }
}

static void add_three_phases(const loop *self) {
  OK(add_schedule(self, (halay_lr_schedule_options){
                            .initial_lr = 0.4, .decay = 0.5, .start_epoch = 3, .end_epoch = 5}));
  add_warmup(self, 2, (halay_lr_warmup_options){.initial_lr = 0.4, .start_divisor = 4});
}

TEST(a_run_resumed_at_any_batch_has_the_rates_of_an_unbroken_one) {
  loop whole = loop_create("keras/sgd", 0.4);
  add_three_phases(&whole);
  loop_run(&whole, 0);
  NEAR(whole.reports[STEPS - 1].lr, 0.2, 1e-15);
  for (int first = 1; first < STEPS; first++) {
    loop resumed = loop_create("keras/sgd", 123);
    add_three_phases(&resumed);
    loop_run(&resumed, first);
    for (int step = first; step < STEPS; step++) {
      NEAR(resumed.reports[step].lr, whole.reports[step].lr, 0);
      NEAR(resumed.reports[step].momentum, whole.reports[step].momentum, 0);
    }
  }
}

TEST(corrected_keras_momentum_follows_pytorch_even_with_two_callbacks_at_once) {
  loop runs[] = {loop_create("keras/sgd", 0.4), loop_create("sgd", 0.4)};
  for (size_t i = 0; i < COUNT(runs); i++) {
    add_warmup(&runs[i], 2, (halay_lr_warmup_options){.start_divisor = 4});
    OK(add_schedule(&runs[i], (halay_lr_schedule_options){.decay = 0.7}));
    loop_run(&runs[i], 0);
  }
  NEAR(weights_of(runs[0].optimizer, "w")[0], weights_of(runs[1].optimizer, "w")[0], 1e-4);
  for (int step = 0; step < STEPS; step++) NEAR(runs[1].reports[step].momentum, 0.9, 0);
  NEAR(runs[0].reports[STEPS - 1].momentum, 0.9, 0);
}

TEST(there_is_no_correction_from_a_rate_of_zero) {
  loop run = loop_create("keras/sgd", 0);
  add_warmup(&run, 1, (halay_lr_warmup_options){.initial_lr = 0.4, .start_divisor = 4});
  loop_run(&run, 0);
  NEAR(run.reports[0].momentum, 0.9, 0);
  assert_true(isfinite(weights_of(run.optimizer, "w")[0]));
}

TEST(groups_keep_their_ratio) {
  for (int given = 0; given < 2; given++) {
    loop run = loop_create("sgd", 0.4);
    halay_group *slow = NULL;
    double lr = 0;
    OK(halay_optimizer_add_group(run.optimizer, &slow));
    OK(halay_group_set(slow, "lr", 0.04));
    OK(add_schedule(&run, (halay_lr_schedule_options){.constant = 0.5, .initial_lr = 2 * given}));
    loop_run(&run, 0);
    OK(halay_group_get(slow, "lr", &lr));
    NEAR(lr, given ? 0.1 : 0.02, 1e-15);
  }
}

TEST(a_warmup_of_no_epochs_does_nothing) {
  loop run = loop_create("sgd", 0.4);
  add_warmup(&run, 0, (halay_lr_warmup_options){.start_divisor = 4});
  loop_run(&run, 0);
  NEAR(run.reports[0].lr, 0.4, 0);
}

static halay_status add_two_groups_in_epoch_2(void *user, const halay_event *event) {
  halay_group **groups = user;
  if (event->hook != HALAY_EPOCH_BEGIN || event->epoch != 2) return HALAY_OK;
  OK(halay_optimizer_add_group(event->optimizer, &groups[0]));
  OK(halay_optimizer_add_group(event->optimizer, &groups[1]));
  return halay_group_set(groups[1], "lr", 8);
}

TEST(a_group_added_in_mid_run_is_scheduled_once) {
  loop run = loop_create("sgd", 1);
  halay_group *groups[2] = {NULL, NULL};
  OK(halay_callbacks_add(run.callbacks, add_two_groups_in_epoch_2, groups, NULL));
  OK(add_schedule(&run, (halay_lr_schedule_options){.constant = 0.25}));
  loop_run(&run, 0);
  for (int i = 0; i < 2; i++) {
    double lr = 0;
    OK(halay_group_get(groups[i], "lr", &lr));
    NEAR(lr, i == 0 ? 0.25 : 2, 0);
  }
}

TEST(a_warmup_scales_a_schedule_over_the_same_epochs) {
  for (int first = 0; first < 2 * BATCHES; first++) {
    loop run = loop_create("sgd", 1);
    if (first % 2) add_warmup(&run, 2, (halay_lr_warmup_options){.start_divisor = 2});
    OK(add_schedule(&run, (halay_lr_schedule_options){.decay = 0.5}));
    if (first % 2 == 0) add_warmup(&run, 2, (halay_lr_warmup_options){.start_divisor = 2});
    loop_run(&run, first);
    for (int step = first; step < STEPS; step++)
      NEAR(run.reports[step].lr, ldexp(fmin(0.5625 + step / 16.0, 1), -(step / BATCHES)), 0);
  }
}

TEST(rate_callbacks_that_would_overwrite_each_other_are_refused) {
  loop run = loop_create("sgd", 1);
  add_warmup(&run, 2.5, (halay_lr_warmup_options){.initial_lr = 1});
  FAILS(halay_callbacks_add_lr_warmup(run.callbacks, 1, NULL), HALAY_ERROR_ARGUMENT,
        "two LR warm-ups would set the rate in epoch 0");
  FAILS(add_schedule(&run, (halay_lr_schedule_options){.decay = 0.5, .initial_lr = 2}),
        HALAY_ERROR_ARGUMENT, "the same initial_lr, not 1 and 2");
  OK(add_schedule(&run, (halay_lr_schedule_options){.decay = 0.5, .start_epoch = 2}));
  FAILS(add_schedule(&run, (halay_lr_schedule_options){.constant = 0.1, .start_epoch = 4}),
        HALAY_ERROR_ARGUMENT, "two LR schedules would set the rate in epoch 4");
  halay_callbacks_destroy(run.callbacks);
}

TEST(a_rate_that_a_schedule_would_overwrite_is_refused) {
  loop run = loop_create("sgd", 1);
  halay_schedule *schedule = NULL;
  halay_group *group = NULL;
  double lr = 0;
  OK(halay_schedule_constant(0.5, &schedule));
  OK(halay_optimizer_add_group(run.optimizer, &group));
  OK(halay_group_set_schedule(group, schedule));
  halay_schedule_destroy(schedule);
  FAILS(halay_optimizer_set(run.optimizer, "lr", 2), HALAY_ERROR_ORDER, "group 1 has a schedule");
  FAILS(halay_group_set(group, "lr", 2), HALAY_ERROR_ORDER, "group 1 has a schedule");
  FAILS(halay_group_set_lr_corrected(group, 2), HALAY_ERROR_ORDER, "group 1 has a schedule");
  add_warmup(&run, 1, (halay_lr_warmup_options){.start_divisor = 2, .steps_per_epoch = 2});
  OK(halay_on_train_begin(run.callbacks, NULL));
  OK(halay_on_epoch_begin(run.callbacks, 0));
  FAILS(halay_on_batch_begin(run.callbacks, 0), HALAY_ERROR_ORDER,
        "a rate callback and the schedule of group 1");
  OK(halay_optimizer_get(run.optimizer, "lr", &lr));
  NEAR(lr, 1, 0);
  OK(halay_group_set_schedule(group, NULL));
  OK(halay_on_batch_begin(run.callbacks, 0));
  halay_callbacks_destroy(run.callbacks);
}

TEST(a_rate_that_a_callback_would_overwrite_before_any_step_is_refused) {
  loop run = loop_create("sgd", 1);
  OK(add_schedule(&run, (halay_lr_schedule_options){.decay = 0.5, .every_batch = true}));
  OK(halay_on_train_begin(run.callbacks, &(halay_loop){HALAY_LOOP_DEFAULTS, .steps_per_epoch = 4}));
  OK(halay_on_epoch_begin(run.callbacks, 0));
  for (int batch = 0; batch < 2; batch++) {
    OK(halay_on_batch_begin(run.callbacks, batch));
    OK(halay_optimizer_set(run.optimizer, "lr", 3)); /* allowed, since a step follows */
    OK(halay_step(run.optimizer, NULL));
    OK(halay_on_batch_end(run.callbacks, NULL));
  }
  OK(halay_optimizer_set(run.optimizer, "lr", 2));
  FAILS(halay_on_batch_begin(run.callbacks, 2), HALAY_ERROR_ORDER, "lr of group 0 was set to 2");
  OK(halay_optimizer_set(run.optimizer, "lr", 1));
  OK(halay_on_batch_begin(run.callbacks, 2));
  halay_callbacks_destroy(run.callbacks);
}

static void keep_message(void *user, halay_log_level level, const char *message) {
  assert_int_equal(level, strstr(message, "warm-up ended") ? HALAY_LOG_INFO : HALAY_LOG_WARNING);
  assert_string_equal(user, "");
  snprintf(user, 256, "%s", message);
}

TEST(notes_and_warnings_come_once_on_rank_0) {
  char message[256] = "";
  halay_context *usual = context;
  OK(halay_init(&(halay_options){HALAY_OPTIONS_DEFAULTS, .log = keep_message, .log_user = message},
                &context));
  loop run = loop_create("sgd", 0.4);
  add_warmup(&run, 2, (halay_lr_warmup_options){.verbose = true});
  loop_run(&run, 0);
  assert_string_equal(message,
                      rank ? "" : "the warm-up ended after 2 epoch(s), at learning rate 0.4");
  OK(halay_shutdown(context));
  context = usual;
}

static halay_status trace(void *user, const halay_event *event) {
  char *text = user;
  double loss = -1;
  if (halay_logs_count(event->logs) > 0) OK(halay_logs_get(event->logs, "loss", &loss));
  snprintf(text + strlen(text), 32, "%d:%d:%d:%g ", event->hook, (int)event->epoch,
           (int)event->batch, loss);
  return HALAY_OK;
}

static void mark_released(void *user) { *(char *)user = '!'; }

TEST(callbacks_run_in_order_and_only_later_ones_see_the_mean) {
  char before[256] = "";
  char after[256] = "";
  char expected[256];
  halay_logs *logs = NULL;
  loop run = loop_create("sgd", 1);
  OK(halay_logs_create(&logs));
  OK(halay_logs_set(logs, "loss", 2 * rank));
  OK(halay_callbacks_add(run.callbacks, trace, before, NULL));
  OK(halay_callbacks_add_metric_average(run.callbacks));
  OK(halay_callbacks_add(run.callbacks, trace, after, mark_released));
  OK(halay_on_train_begin(run.callbacks, NULL));
  OK(halay_on_epoch_begin(run.callbacks, 3));
  OK(halay_on_batch_begin(run.callbacks, 7));
  OK(halay_on_batch_end(run.callbacks, NULL));
  OK(halay_on_epoch_end(run.callbacks, logs));
  OK(halay_on_train_end(run.callbacks, NULL));
  for (int late = 0; late < 2; late++) {
    snprintf(expected, sizeof expected, "0:0:0:-1 1:3:0:-1 2:3:7:-1 3:3:7:-1 4:3:7:%d 5:3:7:-1 ",
             late ? ranks - 1 : 2 * rank);
    assert_string_equal(late ? after : before, expected);
  }
  halay_callbacks_destroy(run.callbacks);
  assert_int_equal(after[0], '!');
  halay_logs_destroy(logs);
}

static halay_status fail_in_epoch_1(void *user, const halay_event *event) {
  if (event->epoch == 2) return halay_on_train_end(user, NULL);
  return event->epoch == 1 ? HALAY_ERROR_CALLBACK : HALAY_OK;
}

static double not_a_number(void *user, double epoch) {
  (void)user;
  return epoch * NAN;
}

TEST(bad_options_and_hooks_out_of_order) {
  loop run = loop_create("sgd", 1);
  halay_callbacks *hooks = run.callbacks;
  FAILS(halay_callbacks_add_broadcast(hooks, ranks), HALAY_ERROR_ARGUMENT, "the root is");
  FAILS(halay_callbacks_add_lr_schedule(hooks, NULL), HALAY_ERROR_ARGUMENT, "exactly one of");
  FAILS(add_schedule(&run, (halay_lr_schedule_options){.decay = NAN}), HALAY_ERROR_ARGUMENT,
        "decay");
  FAILS(
      add_schedule(&run, (halay_lr_schedule_options){.decay = 1, .start_epoch = 3, .end_epoch = 2}),
      HALAY_ERROR_ARGUMENT, "end_epoch is 2");
  FAILS(halay_callbacks_add_lr_warmup(hooks, INFINITY, NULL), HALAY_ERROR_ARGUMENT,
        "epochs is inf");
  FAILS(add_schedule(&run, (halay_lr_schedule_options){.decay = 1, .initial_lr = 1e300}),
        HALAY_ERROR_ARGUMENT, "initial_lr is 1e+300, but must be at most");
  FAILS(halay_optimizer_set(run.optimizer, "lr", 1e300), HALAY_ERROR_ARGUMENT, "float32's range");
  OK(halay_callbacks_add(hooks, fail_in_epoch_1, hooks, NULL));
  OK(add_schedule(&run, (halay_lr_schedule_options){.multiplier = not_a_number}));

  FAILS(halay_on_batch_begin(hooks, 0), HALAY_ERROR_ORDER, "next comes halay_on_train_begin");
  OK(halay_on_train_begin(hooks, NULL));
  FAILS(halay_callbacks_add_metric_average(hooks), HALAY_ERROR_ORDER,
        "before halay_on_train_begin");
  FAILS(halay_on_epoch_end(hooks, NULL), HALAY_ERROR_ORDER, "next comes halay_on_epoch_begin");
  FAILS(halay_on_epoch_begin(hooks, -1), HALAY_ERROR_ARGUMENT, "-1 is negative");
  FAILS(halay_on_epoch_begin(hooks, 1), HALAY_ERROR_CALLBACK, "callback 0 failed");
  FAILS(halay_on_epoch_begin(hooks, 2), HALAY_ERROR_ORDER, "from inside a callback");
  OK(halay_on_epoch_begin(hooks, 0));
  FAILS(halay_on_batch_begin(hooks, 0), HALAY_ERROR_ARGUMENT, "multiplier is *nan in epoch 0");
  OK(halay_on_train_end(hooks, NULL));
  halay_callbacks_destroy(hooks);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(the_default_warmup_starts_from_one_ranks_share),
      cmocka_unit_test(a_warmup_never_passes_the_base_rate),
      cmocka_unit_test(a_run_resumed_at_any_batch_has_the_rates_of_an_unbroken_one),
      cmocka_unit_test(corrected_keras_momentum_follows_pytorch_even_with_two_callbacks_at_once),
      cmocka_unit_test(there_is_no_correction_from_a_rate_of_zero),
      cmocka_unit_test(groups_keep_their_ratio),
      cmocka_unit_test(a_warmup_of_no_epochs_does_nothing),
      cmocka_unit_test(a_group_added_in_mid_run_is_scheduled_once),
      cmocka_unit_test(a_warmup_scales_a_schedule_over_the_same_epochs),
      cmocka_unit_test(rate_callbacks_that_would_overwrite_each_other_are_refused),
      cmocka_unit_test(a_rate_that_a_schedule_would_overwrite_is_refused),
      cmocka_unit_test(a_rate_that_a_callback_would_overwrite_before_any_step_is_refused),
      cmocka_unit_test(notes_and_warnings_come_once_on_rank_0),
      cmocka_unit_test(callbacks_run_in_order_and_only_later_ones_see_the_mean),
      cmocka_unit_test(bad_options_and_hooks_out_of_order),
  };
  return run_job(tests, COUNT(tests));
}
