/* The CSV and TensorBoard logs: means over the ranks, and a disk that fills up. The argument is the
 * device. */
#include "tests/support/job.h"

#include <glob.h>
#include <signal.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/stat.h>

#define HEADING "when,epoch,step,metric,value\n"

static char folder[64], path[96];
static halay_optimizer *optimizer;
static halay_callbacks *callbacks;
static halay_logs *logs;

static void set_up(void) {
  scratch_make(folder);
  snprintf(path, sizeof path, "%s/log.csv", folder);
  optimizer = one_tensor("sgd", 1);
  OK(halay_callbacks_create(optimizer, &callbacks));
  OK(halay_logs_create(&logs));
}

static void tear_down(void) {
  OK(halay_optimizer_destroy(optimizer));
  halay_callbacks_destroy(callbacks);
  halay_logs_destroy(logs);
  scratch_remove(folder);
}

/* Returns logs whose mean over the ranks is `mean`. With several ranks, rank 0's value differs. */
static halay_logs *loss(double mean) {
  halay_logs_clear(logs);
  OK(halay_logs_set(logs, "loss", mean + 10 * rank - 5 * (ranks - 1)));
  return logs;
}

static void begin(void) {
  OK(halay_on_train_begin(callbacks, NULL));
  OK(halay_on_epoch_begin(callbacks, 0));
}

static void train_batch(halay_logs *given) {
  OK(halay_on_batch_begin(callbacks, halay_optimizer_steps_taken(optimizer)));
  OK(halay_step(optimizer, NULL));
  OK(halay_on_batch_end(callbacks, given));
}

static void evaluate(halay_logs *given) {
  OK(halay_on_eval_begin(callbacks));
  OK(halay_on_eval_end(callbacks, given));
}

static void expect_file(const char *expected) {
  char text[1024] = "";
  if (rank != 0) return;
  FILE *file = fopen(path, "re");
  assert_non_null(file);
  assert_true(fread(text, 1, sizeof text - 1, file) < sizeof text - 1);
  fclose(file);
  assert_string_equal(text, expected);
}

TEST(rows_are_means_wherever_the_writer_and_the_average_are_added) {
  enum { ALONE, BEFORE_AVERAGE, AFTER_AVERAGE, ON_RANK_0, CASES };
  for (int placement = 0; placement < CASES; placement++) {
    set_up();
    if (placement == AFTER_AVERAGE) OK(halay_callbacks_add_metric_average(callbacks));
    if (placement != ON_RANK_0 || rank == 0) OK(halay_callbacks_add_csv_log(callbacks, path, 1));
    if (placement == BEFORE_AVERAGE) OK(halay_callbacks_add_metric_average(callbacks));
    begin();
    train_batch(loss(6));
    train_batch(loss(7));
    evaluate(loss(1));
    evaluate(loss(2));
    OK(halay_on_epoch_end(callbacks, loss(8)));
    expect_file(HEADING "batch,0,1,loss,6\nbatch,0,2,loss,7\nevaluation,0,2,loss,1\n"
                        "evaluation,0,2,loss,2\nepoch,0,2,loss,8\n");
    OK(halay_on_train_end(callbacks, NULL));
    tear_down();
  }
}

/* Rank 0 ends its batch before any other does, so a hook that waited would never return. */
TEST(a_batch_waits_for_no_rank_and_its_row_is_written_in_the_next_step) {
  set_up();
  OK(halay_callbacks_add_csv_log(callbacks, path, 1));
  begin();
  OK(halay_on_batch_begin(callbacks, 0));
  OK(halay_step(optimizer, NULL));
  if (rank == 0) OK(halay_on_batch_end(callbacks, loss(6)));
  OK(halay_barrier(context, "rank 0 is done"));
  if (rank != 0) OK(halay_on_batch_end(callbacks, loss(6)));
  train_batch(NULL);
  expect_file(HEADING "batch,0,1,loss,6\n");
  tear_down();
}

TEST(a_checkpoint_is_never_ahead_of_the_log) {
  halay_checkpoints *checkpoints = NULL;
  set_up();
  OK(halay_checkpoints_open(
      optimizer, folder, &(halay_checkpoints_options){HALAY_CHECKPOINTS_DEFAULTS, .every_steps = 1},
      &checkpoints));
  OK(halay_callbacks_add_checkpoint(callbacks, checkpoints));
  OK(halay_callbacks_add_csv_log(callbacks, path, 1));
  begin();
  train_batch(loss(6));
  expect_file(HEADING "batch,0,1,loss,6\n");
  tear_down();
}

TEST(a_mean_is_weighted_and_over_the_ranks_that_have_not_joined) {
  set_up();
  OK(halay_callbacks_add_csv_log(callbacks, path, 1));
  begin();
  for (int batch = 0; batch < (rank == 0 ? 1 : 3); batch++) {
    halay_logs_clear(logs);
    OK(halay_logs_add(logs, "loss", rank == 0 ? 1 : 11, rank == 0 ? 9 : rank == 1));
    train_batch(logs);
  }
  OK(halay_join(context, NULL));
  OK(halay_on_epoch_end(callbacks, logs));
  expect_file(ranks == 1 ? HEADING "batch,0,1,loss,1\nepoch,0,1,loss,1\n"
                         : HEADING
                  "batch,0,1,loss,2\nbatch,0,2,loss,11\nbatch,0,3,loss,11\nepoch,0,3,loss,2\n");
  tear_down();
}

TEST(rank_0_may_evaluate_alone_or_call_every_hook_alone) {
  for (int has_others = 0; has_others < 2; has_others++) {
    set_up();
    OK(halay_callbacks_add_csv_log(callbacks, path, 0));
    OK(halay_logs_set(logs, "accuracy", 0.5));
    if (rank == 0 || has_others) begin();
    OK(halay_step(optimizer, NULL));
    if (rank == 0) evaluate(logs);
    if (rank == 0 || has_others) OK(halay_on_epoch_end(callbacks, logs));
    if (rank == 0 || has_others) OK(halay_on_train_end(callbacks, NULL));
    OK(halay_step(optimizer, NULL));
    expect_file(HEADING "evaluation,0,1,accuracy,0.5\nepoch,0,1,accuracy,0.5\n");
    tear_down();
  }
}

TEST(the_last_rows_outlive_their_callbacks) {
  set_up();
  OK(halay_callbacks_add_csv_log(callbacks, path, 0));
  evaluate(loss(6));
  halay_callbacks_destroy(callbacks);
  OK(halay_optimizer_destroy(optimizer));
  expect_file(HEADING "evaluation,0,0,loss,6\n");
  callbacks = NULL;
  optimizer = NULL;
  tear_down();
}

static off_t size_of(const char *file) {
  struct stat about;
  assert_int_equal(stat(file, &about), 0);
  return about.st_size;
}

/* The disk has room for only 5 bytes of the second batch's row. */
static void train_on_a_full_disk(const char *file) {
  struct rlimit usual;
  getrlimit(RLIMIT_FSIZE, &usual);
  signal(SIGXFSZ, SIG_IGN);
  train_batch(NULL);
  off_t before = rank == 0 ? size_of(file) : 0;
  if (rank == 0) setrlimit(RLIMIT_FSIZE, &(struct rlimit){(rlim_t)before + 5, usual.rlim_max});
  train_batch(loss(6));
  train_batch(NULL);
  setrlimit(RLIMIT_FSIZE, &usual);
  if (rank == 0) assert_int_equal(size_of(file), before);
  train_batch(loss(7));
}

TEST(a_torn_row_is_cut_off_and_the_end_of_training_fails) {
  set_up();
  OK(halay_callbacks_add_csv_log(callbacks, path, 1));
  begin();
  train_on_a_full_disk(path);
  FAILS(halay_on_train_end(callbacks, NULL), HALAY_ERROR_FILE, "cannot write *log.csv: File too");
  expect_file(HEADING "batch,0,4,loss,7\n");
  begin();
  OK(halay_on_train_end(callbacks, NULL));
  tear_down();
}

TEST(a_torn_event_is_cut_off_and_without_an_end_of_training_the_shutdown_fails) {
  halay_context *usual = context;
  glob_t found = {0};
  context = context_of_first(ranks);
  set_up();
  OK(halay_callbacks_add_tensorboard(callbacks, folder, 1));
  snprintf(path, sizeof path, "%s/events*", folder);
  if (rank == 0) assert_int_equal(glob(path, 0, NULL, &found), 0);
  begin();
  train_on_a_full_disk(found.gl_pathv ? found.gl_pathv[0] : "");
  FAILS(halay_shutdown(context), HALAY_ERROR_FILE, "cannot write *events.out");
  globfree(&found);
  context = usual;
  optimizer = NULL;
  tear_down();
}

TEST(a_row_that_a_kill_tore_is_removed_when_the_file_is_opened) {
  static const char *const torn[] = {"when,ep", "when,epoch,step,metric,va",
                                     HEADING "epoch,0,1,loss,", HEADING "epoch,0,1,\"two\nli"};
  for (size_t i = 0; i < COUNT(torn); i++) {
    set_up();
    FILE *file = rank == 0 ? fopen(path, "we") : NULL;
    if (file) fputs(torn[i], file);
    if (file) fclose(file);
    OK(halay_callbacks_add_csv_log(callbacks, path, 0));
    evaluate(loss(6));
    OK(halay_step(optimizer, NULL));
    expect_file(HEADING "evaluation,0,0,loss,6\n");
    tear_down();
  }
}

TEST(a_second_callback_list_on_rank_0_changes_no_mean) {
  set_up();
  halay_callbacks *extra = NULL;
  OK(halay_callbacks_add_csv_log(callbacks, path, 1));
  begin();
  if (rank == 0) {
    OK(halay_callbacks_create(optimizer, &extra));
    OK(halay_on_train_begin(extra, NULL));
    OK(halay_on_epoch_begin(extra, 0));
    OK(halay_on_batch_begin(extra, 0));
  }
  OK(halay_on_batch_begin(callbacks, 0));
  OK(halay_step(optimizer, NULL));
  if (extra) OK(halay_on_batch_end(extra, loss(6)));
  OK(halay_on_batch_end(callbacks, loss(6)));
  train_batch(NULL);
  expect_file(HEADING "batch,0,1,loss,6\n");
  halay_callbacks_destroy(extra);
  tear_down();
}

TEST(evaluations_that_cannot_be_matched_give_an_error_and_no_row) {
  if (ranks == 1) skip();
  set_up();
  OK(halay_callbacks_add_csv_log(callbacks, path, 0));
  if (rank == 0) evaluate(loss(100));
  evaluate(loss(6));
  FAILS(halay_optimizer_destroy(optimizer), HALAY_ERROR_FILE, "different numbers of evaluations");
  expect_file(HEADING);
  tear_down();
}

TEST(a_whole_last_row_without_a_line_end_stays) {
  set_up();
  FILE *file = rank == 0 ? fopen(path, "we") : NULL;
  if (file) fputs(HEADING "epoch,0,1,\"a,b\",0.1", file);
  if (file) fclose(file);
  OK(halay_callbacks_add_csv_log(callbacks, path, 0));
  evaluate(loss(6));
  OK(halay_step(optimizer, NULL));
  expect_file(HEADING "epoch,0,1,\"a,b\",0.1\nevaluation,0,0,loss,6\n");
  tear_down();
}

int main(int argc, char **argv) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(rows_are_means_wherever_the_writer_and_the_average_are_added),
      cmocka_unit_test(a_batch_waits_for_no_rank_and_its_row_is_written_in_the_next_step),
      cmocka_unit_test(a_checkpoint_is_never_ahead_of_the_log),
      cmocka_unit_test(a_mean_is_weighted_and_over_the_ranks_that_have_not_joined),
      cmocka_unit_test(rank_0_may_evaluate_alone_or_call_every_hook_alone),
      cmocka_unit_test(the_last_rows_outlive_their_callbacks),
      cmocka_unit_test(a_torn_row_is_cut_off_and_the_end_of_training_fails),
      cmocka_unit_test(a_torn_event_is_cut_off_and_without_an_end_of_training_the_shutdown_fails),
      cmocka_unit_test(a_row_that_a_kill_tore_is_removed_when_the_file_is_opened),
      cmocka_unit_test(a_second_callback_list_on_rank_0_changes_no_mean),
      cmocka_unit_test(evaluations_that_cannot_be_matched_give_an_error_and_no_row),
      cmocka_unit_test(a_whole_last_row_without_a_line_end_stays),
  };
  return run_job_on(argc > 1 ? argv[1] : "cpu", tests, COUNT(tests));
}
