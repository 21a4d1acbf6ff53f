/* Weighted metrics, evaluation's hooks and early stopping. */
#include "tests/support/job.h"

#include <stdio.h>

static double value_of(const halay_logs *logs, const char *name) {
  double value = 0;
  OK(halay_logs_get(logs, name, &value));
  return value;
}

TEST(a_mean_is_weighted_where_weights_are_given) {
  halay_context *two = context_of_first(2);
  halay_logs *logs = NULL;
  if (!two) return;
  OK(halay_logs_create(&logs));
  OK(halay_logs_set(logs, "plain", rank == 0 ? 1 : 11));
  OK(halay_logs_add(logs, "weighted", rank == 0 ? 0 : 11, rank == 0 ? 6 : 1));
  OK(halay_logs_add(logs, "weighted", rank == 0 ? 3 : NAN, rank == 0 ? 3 : 0));
  OK(halay_logs_add(logs, "unseen", 4, 0));
  for (int again = 0; again < 2; again++) {
    OK(halay_logs_average(two, logs));
    NEAR(value_of(logs, "plain"), ranks > 1 ? 6 : 1, 1e-12);
    NEAR(value_of(logs, "weighted"), ranks > 1 ? 2 : 1, 1e-12);
    assert_true(isnan(value_of(logs, "unseen")));
  }
  FAILS(halay_logs_add(logs, "weighted", 1, -1), HALAY_ERROR_ARGUMENT,
        "the weight of metric 'weighted' is -1");
  halay_logs_destroy(logs);
  OK(halay_shutdown(two));
}

TEST(a_second_average_changes_no_bit) {
  halay_logs *logs = NULL;
  OK(halay_logs_create(&logs));
  for (int i = 1; i < 100; i++) {
    halay_logs_clear(logs);
    OK(halay_logs_add(logs, "loss", 0.1 * i + rank, i + rank));
    OK(halay_logs_average(context, logs));
    double first = value_of(logs, "loss");
    OK(halay_logs_average(context, logs));
    NEAR(value_of(logs, "loss"), first, 0);
  }
  halay_logs_destroy(logs);
}

TEST(logs_hold_many_metrics_up_to_a_limit) {
  enum { MOST = 1 << 16 };
  halay_logs *logs = NULL;
  char name[16];
  OK(halay_logs_create(&logs));
  for (int i = 0; i < MOST; i++) {
    snprintf(name, sizeof name, "%05d", i ^ 0xff);
    OK(halay_logs_set(logs, name, i ^ 0xff));
  }
  for (int i = 0; i < MOST; i++) NEAR(value_of(logs, halay_logs_name(logs, (size_t)i)), i, 0);
  FAILS(halay_logs_set(logs, "more", 0), HALAY_ERROR_ARGUMENT, "logs hold at most 65536");
  halay_logs_destroy(logs);
}

static halay_status note_hook(void *user, const halay_event *event) {
  char *notes = user;
  notes += strlen(notes);
  notes[0] = (char)('a' + event->hook);
  notes[1] = (char)('0' + event->batch);
  return HALAY_OK;
}

TEST(an_evaluation_fits_anywhere_outside_a_batch) {
  halay_callbacks *callbacks = NULL;
  char notes[64] = "";
  OK(halay_callbacks_create(one_tensor("sgd", 1), &callbacks));
  OK(halay_callbacks_add(callbacks, note_hook, notes, NULL));
  OK(halay_on_eval_begin(callbacks));
  OK(halay_on_eval_end(callbacks, NULL));
  OK(halay_on_train_begin(callbacks, NULL));
  OK(halay_on_epoch_begin(callbacks, 0));
  OK(halay_on_batch_begin(callbacks, 7));
  FAILS(halay_on_eval_begin(callbacks), HALAY_ERROR_ORDER, "next comes halay_on_batch_end");
  OK(halay_on_batch_end(callbacks, NULL));
  OK(halay_on_eval_begin(callbacks));
  OK(halay_on_eval_batch_begin(callbacks, 2));
  OK(halay_on_eval_batch_end(callbacks, NULL));
  FAILS(halay_on_epoch_end(callbacks, NULL), HALAY_ERROR_ORDER, "halay_on_eval_end");
  OK(halay_on_eval_end(callbacks, NULL));
  OK(halay_on_epoch_end(callbacks, NULL));
  assert_string_equal(notes, "g0j0a0b0c7d7g7h2i2j2e7");
  halay_callbacks_destroy(callbacks);
}

/* Returns the last epoch that ran. The ranks' own losses would stop each after a different one. */
static int64_t run_epochs(const char *folder, int64_t end) {
  static const double losses[] = {5, 4, 4.5, 3, 2.95, NAN, 3.5, 1, 0};
  halay_optimizer *optimizer = one_tensor("sgd", 1);
  halay_checkpoints *checkpoints = NULL;
  halay_callbacks *callbacks = NULL;
  halay_logs *logs = NULL;
  int64_t epoch = 0;
  int64_t batch = 0;
  OK(halay_logs_create(&logs));
  OK(halay_checkpoints_open(optimizer, folder, NULL, &checkpoints));
  OK(halay_callbacks_create(optimizer, &callbacks));
  OK(halay_callbacks_add_checkpoint(callbacks, checkpoints));
  OK(halay_callbacks_add_early_stopping(
      callbacks, "loss",
      &(halay_early_stopping_options){HALAY_EARLY_STOPPING_DEFAULTS, .patience = 3,
                                      .min_delta = 0.1}));
  OK(halay_checkpoints_load(checkpoints, NULL, &(bool){false}));
  OK(halay_callbacks_position(callbacks, &epoch, &batch));
  OK(halay_on_train_begin(callbacks, NULL));
  for (; epoch < end && !halay_should_stop(optimizer); epoch++) {
    OK(halay_on_epoch_begin(callbacks, epoch));
    OK(halay_step(optimizer, NULL));
    if (epoch == 0)
      FAILS(halay_on_epoch_end(callbacks, logs), HALAY_ERROR_ARGUMENT,
            "early stopping: *no metric 'loss'");
    OK(halay_logs_set(logs, "loss", losses[epoch] + (double)(epoch * (2 * rank - (ranks - 1)))));
    OK(halay_on_epoch_end(callbacks, logs));
  }
  OK(halay_on_train_end(callbacks, logs));
  halay_callbacks_destroy(callbacks);
  halay_logs_destroy(logs);
  OK(halay_optimizer_destroy(optimizer));
  return epoch - 1;
}

TEST(all_ranks_stop_early_together_even_across_a_resume) {
  char folder[64];
  scratch_make(folder);
  assert_int_equal(run_epochs(folder, 5), 4);
  assert_int_equal(run_epochs(folder, 9), 6);
  assert_int_equal(run_epochs(folder, 9), 6);
  scratch_remove(folder);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(a_mean_is_weighted_where_weights_are_given),
      cmocka_unit_test(a_second_average_changes_no_bit),
      cmocka_unit_test(logs_hold_many_metrics_up_to_a_limit),
      cmocka_unit_test(an_evaluation_fits_anywhere_outside_a_batch),
      cmocka_unit_test(all_ranks_stop_early_together_even_across_a_resume),
  };
  return run_job(tests, COUNT(tests));
}
