#include "tests/support/job.h"
#include "tests/support/noise.h"

#include <mpi.h>

static halay_sampler *make(halay_context *ctx, int64_t samples, int64_t batch_size,
                           halay_sampler_options options) {
  halay_sampler *sampler = NULL;
  options.size = sizeof options;
  OK(halay_sampler_create(ctx, samples, batch_size, &options, &sampler));
  return sampler;
}

static halay_batch next(halay_sampler *sampler) {
  halay_batch batch = {HALAY_BATCH_DEFAULTS};
  OK(halay_sampler_next(sampler, &batch));
  return batch;
}

static halay_context *alone(void) {
  halay_context *own = NULL;
  OK(halay_init(&(halay_options){HALAY_OPTIONS_DEFAULTS, .mpi_comm = MPI_Comm_c2f(MPI_COMM_SELF)},
                &own));
  return own;
}

TEST(each_epoch_has_each_sample_once_in_the_batches_of_one_rank) {
  halay_context *own = alone();
  for (uint64_t trial = 0; trial < 40; trial++) {
    uint64_t seed = trial;
    int64_t samples = trial == 0 ? 10 : (int64_t)noise_below(&seed, trial % 2 ? 20 : 3000);
    int64_t batch_size = 1 + (int64_t)noise_below(&seed, 50);
    halay_sampler_options options = {.seed = trial,
                                     .in_order = trial % 5 == 0,
                                     .drop_last = trial % 7 == 3 && samples >= batch_size};
    halay_sampler *shared = make(context, samples, batch_size, options);
    halay_sampler *whole = make(own, samples, batch_size, options);
    for (int64_t epoch = 0; epoch < 2; epoch++) {
      int *seen = zeros((size_t)samples, sizeof *seen);
      int64_t steps = 0;
      for (halay_batch all; (all = next(whole)).global_count > 0; steps++) {
        halay_batch mine = next(shared);
        assert_true(mine.epoch == epoch && mine.index == steps && mine.global_count == all.count);
        assert_in_range(mine.count, all.count / ranks, (all.count + ranks - 1) / ranks);
        for (int64_t i = 0; i < mine.count; i++) {
          assert_int_equal(mine.samples[i], all.samples[mine.first + i]);
          if (options.in_order)
            assert_int_equal(mine.samples[i], steps * batch_size + mine.first + i);
          seen[mine.samples[i]]++;
        }
      }
      assert_int_equal(next(shared).global_count, 0);
      assert_int_equal(steps, halay_sampler_steps_per_epoch(shared));
      MPI_Allreduce(MPI_IN_PLACE, seen, (int)samples, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
      int64_t unseen = 0;
      for (int64_t i = 0; i < samples; i++) {
        assert_in_range(seen[i], 0, 1);
        unseen += !seen[i];
      }
      assert_int_equal(unseen, options.drop_last ? samples % batch_size : 0);
      free(seen);
    }
    halay_sampler_destroy(shared);
    halay_sampler_destroy(whole);
  }
  OK(halay_shutdown(own));
}

TEST(every_order_is_about_as_likely) {
  enum { SAMPLES = 5, EPOCHS = 25000 };
  halay_context *own = alone();
  halay_sampler *sampler = make(own, SAMPLES, SAMPLES, (halay_sampler_options){0});
  int pairs[SAMPLES][SAMPLES] = {0};
  for (int epoch = 0; epoch < EPOCHS; epoch++) {
    OK(halay_sampler_seek(sampler, epoch, 0));
    halay_batch batch = next(sampler);
    pairs[batch.samples[0]][batch.samples[1]]++;
  }
  for (int a = 0; a < SAMPLES; a++)
    for (int b = 0; b < SAMPLES; b++) NEAR(pairs[a][b], a == b ? 0 : EPOCHS / 20.0, 150);
  halay_sampler_destroy(sampler);
  OK(halay_shutdown(own));
}

/* A checkpoint holds only a position in the order, so another order would break a resume. */
TEST(the_sample_order_is_the_same_in_every_release) {
  halay_context *own = alone();
  halay_sampler *sampler = make(own, 1000000000000, 2, (halay_sampler_options){.seed = 7});
  OK(halay_sampler_seek(sampler, 3, 5000));
  halay_batch batch = next(sampler);
  assert_int_equal(batch.samples[0], 310030475818);
  assert_int_equal(batch.samples[1], 481946405372);
  halay_sampler_destroy(sampler);
  OK(halay_shutdown(own));
}

TEST(ranks_that_differ_are_named) {
  halay_sampler *sampler = NULL;
  FAILS(halay_sampler_create(context, 10, 0, NULL, &sampler), HALAY_ERROR_ARGUMENT,
        "batch size is 0");
  halay_sampler_options options = {HALAY_SAMPLER_DEFAULTS, .drop_last = true};
  FAILS(halay_sampler_create(context, 10, 11, &options, &sampler), HALAY_ERROR_ARGUMENT,
        "would leave out all 10 samples");
  options.micro_batch_size = -1;
  FAILS(halay_sampler_create(context, 10, 2, &options, &sampler), HALAY_ERROR_ARGUMENT,
        "micro-batch size is -1");
  options.micro_batch_size = 1 + rank;
  if (ranks > 1)
    FAILS(halay_sampler_create(context, 10, 2, &options, &sampler), HALAY_ERROR_MISMATCH,
          "micro_batch_size 1, but rank 1 has micro_batch_size 2");
  if (ranks > 1)
    FAILS(halay_sampler_create(
              context, 10, 2,
              &(halay_sampler_options){HALAY_SAMPLER_DEFAULTS, .seed = (uint64_t)rank}, &sampler),
          HALAY_ERROR_MISMATCH, "10 samples with seed 0, but rank 1 has 10 samples with seed 1");
}

TEST(a_sampler_may_outlive_its_context) {
  halay_context *own = alone();
  halay_sampler *sampler = make(own, 3, 4, (halay_sampler_options){0});
  OK(halay_shutdown(own));
  assert_int_equal(next(sampler).count, 3);
  halay_sampler_destroy(sampler);
}

/* ---- Samplers and steps. */

enum { FULL_BATCHES = 3, FEW_EPOCHS = 3 };
static const char on_empty_batch[] = "the empty one that ends an epoch";

/* An epoch has FULL_BATCHES batches of two samples a rank, and then a batch of `rest` samples. */
static halay_sampler *make_with_rest(int64_t rest, bool in_order) {
  int64_t batch_size = 2 * (int64_t)ranks;
  return make(context, FULL_BATCHES * batch_size + rest, batch_size,
              (halay_sampler_options){.in_order = in_order});
}

static void step_with_weight(halay_optimizer *optimizer, int64_t weight) {
  OK(halay_set_sample_weight(optimizer, (double)weight));
  OK(halay_step(optimizer, NULL));
}

static void evaluate(halay_sampler *sampler) {
  while (next(sampler).global_count > 0) continue;
}

static void expect_unequal_shares(halay_optimizer *optimizer) {
  if (ranks > 1)
    FAILS(halay_step(optimizer, NULL), HALAY_ERROR_ORDER, "batch of 1 in unequal shares");
}

TEST(a_loop_that_counts_its_batches_cannot_step_on_the_empty_one) {
  for (int variant = 0; variant < 16; variant++) {
    bool has_weights = variant & 1;
    bool accumulates = variant & 2;
    halay_optimizer *optimizer = one_tensor("sgd", 1);
    halay_sampler *train = make_with_rest(ranks, variant & 4);
    halay_sampler *test = make_with_rest(1, variant & 8);
    for (int epoch = 0; epoch < FEW_EPOCHS; epoch++) {
      for (int64_t i = 0; i < halay_sampler_steps_per_epoch(train); i++) {
        halay_batch batch = next(train);
        if (accumulates) OK(halay_accumulate(optimizer));
        if (batch.global_count == 0) {
          if (has_weights) OK(halay_set_sample_weight(optimizer, 0));
          FAILS(halay_step(optimizer, NULL), HALAY_ERROR_ORDER, on_empty_batch);
          batch = next(train);
        }
        assert_true(batch.epoch == epoch && batch.index == i);
        if (has_weights) OK(halay_set_sample_weight(optimizer, (double)batch.count));
        OK(halay_step(optimizer, NULL));
      }
      evaluate(test);
    }
    assert_int_equal(halay_optimizer_steps_taken(optimizer), FEW_EPOCHS * (FULL_BATCHES + 1));
    halay_sampler_destroy(train);
    halay_sampler_destroy(test);
    OK(halay_optimizer_destroy(optimizer));
  }
}

TEST(a_checkpoint_after_an_epochs_last_batch_resumes_before_the_empty_one) {
  char folder[64];
  scratch_make(folder);
  for (int run = 0; run < 2; run++) {
    halay_optimizer *optimizer = one_tensor("sgd", 1);
    halay_sampler *sampler = make_with_rest(0, false);
    halay_checkpoints *checkpoints = NULL;
    OK(halay_checkpoints_open(optimizer, folder, NULL, &checkpoints));
    OK(halay_checkpoints_track_sampler(checkpoints, "train", sampler));
    OK(halay_checkpoints_load(checkpoints, NULL, &(bool){false}));
    if (run == 1) {
      assert_int_equal(next(sampler).global_count, 0);
      FAILS(halay_step(optimizer, NULL), HALAY_ERROR_ORDER, on_empty_batch);
    }
    for (int i = 0; i < FULL_BATCHES; i++) {
      halay_batch batch = next(sampler);
      assert_true(batch.epoch == run && batch.index == i);
      OK(halay_step(optimizer, NULL));
    }
    OK(halay_checkpoints_save(checkpoints));
    halay_sampler_destroy(sampler);
    OK(halay_optimizer_destroy(optimizer));
  }
  scratch_remove(folder);
}

TEST(unequal_shares_are_found_in_any_accumulated_batch_and_beside_an_evaluation) {
  halay_optimizer *optimizer = one_tensor("sgd", 1);
  halay_sampler *train = make_with_rest(1, false);
  halay_sampler *test = make_with_rest(0, true);
  for (int variant = 0; variant < 3; variant++) {
    OK(halay_sampler_seek(train, 0, 2 * (int64_t)ranks * FULL_BATCHES));
    evaluate(test);
    assert_int_equal(next(train).global_count, 1);
    if (variant > 0) assert_int_equal(next(train).global_count, 0);
    if (variant > 1) OK(halay_accumulate(optimizer));
    if (variant > 1) next(train);
    expect_unequal_shares(optimizer);
    OK(halay_discard_batch(optimizer));
    next(train);
    next(train);
    OK(halay_step(optimizer, NULL));
  }
  halay_sampler_destroy(train);
  halay_sampler_destroy(test);
  OK(halay_optimizer_destroy(optimizer));
}

TEST(an_evaluation_or_a_skipped_batch_is_not_an_error) {
  for (int variant = 0; variant < 8; variant++) {
    bool has_own_data = variant & 1;
    halay_optimizer *optimizer = one_tensor("sgd", 1);
    halay_sampler *train = make_with_rest(1, false);
    halay_sampler *test = make_with_rest(1, variant & 2);
    for (int step = 0; step < 4 * FEW_EPOCHS; step++) {
      while (!has_own_data && next(train).global_count < 2 * (int64_t)ranks) continue;
      if (has_own_data || variant & 4)
        evaluate(test);
      else
        next(test);
      OK(halay_step(optimizer, NULL));
    }
    halay_sampler_destroy(train);
    halay_sampler_destroy(test);
    OK(halay_optimizer_destroy(optimizer));
  }
}

TEST(a_loop_that_counts_and_accumulates_cannot_take_in_the_empty_batch) {
  halay_optimizer *optimizer = one_tensor("sgd", 1);
  halay_sampler *sampler = NULL;
  OK(halay_sampler_create(context, (int64_t)4 * ranks, ranks, NULL, &sampler));
  for (int step = 1; step <= 3; step++) {
    next(sampler);
    OK(halay_accumulate(optimizer));
    next(sampler);
    if (step < 3) OK(halay_step(optimizer, NULL));
  }
  FAILS(halay_step(optimizer, NULL), HALAY_ERROR_ORDER, on_empty_batch);
  halay_sampler_destroy(sampler);
  OK(halay_optimizer_destroy(optimizer));
}

TEST(a_validation_batch_in_each_step_does_not_hide_unequal_shares) {
  if (ranks == 1) skip();
  halay_optimizer *optimizer = one_tensor("sgd", 1);
  halay_sampler *train = NULL;
  halay_sampler *validation = make_with_rest(0, true);
  OK(halay_sampler_create(context, 100, 1, NULL, &train));
  next(validation);
  next(train);
  expect_unequal_shares(optimizer);
  halay_sampler_destroy(train);
  halay_sampler_destroy(validation);
  OK(halay_optimizer_destroy(optimizer));
}

TEST(a_loader_may_read_ahead) {
  for (int variant = 0; variant < 8; variant++) {
    halay_optimizer *optimizer = one_tensor("sgd", 1);
    halay_sampler *loader = make_with_rest(0, variant & 1);
    for (int ahead = 0; ahead < (variant & 2 ? 2 : 1); ahead++) next(loader);
    for (int batch = 0; batch < FEW_EPOCHS * (FULL_BATCHES + 1); batch++) {
      next(loader);
      if (batch % (FULL_BATCHES + 1) == FULL_BATCHES) continue;
      if (variant & 4) OK(halay_accumulate(optimizer));
      OK(halay_step(optimizer, NULL));
    }
    halay_sampler_destroy(loader);
    OK(halay_optimizer_destroy(optimizer));
  }
}

TEST(the_step_checks_the_tracked_sampler_and_not_the_loaders) {
  char folder[64];
  scratch_make(folder);
  halay_optimizer *optimizer = one_tensor("sgd", 1);
  halay_sampler *tracked = make_with_rest(1, false);
  halay_sampler *loader = make_with_rest(1, false);
  halay_checkpoints *checkpoints = NULL;
  OK(halay_checkpoints_open(optimizer, folder, NULL, &checkpoints));
  OK(halay_checkpoints_track_sampler(checkpoints, "train", tracked));
  next(loader);
  next(loader);
  for (int i = 0; i <= FULL_BATCHES; i++) {
    next(loader);
    next(tracked);
    if (i < FULL_BATCHES) OK(halay_step(optimizer, NULL));
  }
  expect_unequal_shares(optimizer);
  halay_sampler_destroy(tracked);
  halay_sampler_destroy(loader);
  OK(halay_optimizer_destroy(optimizer));
  scratch_remove(folder);
}

/* `optimizer` steps after every second batch, and on the leftover batch after the epoch's end.
 * `other` does not train on the sampler's data. */
TEST(accumulating_over_batches_beside_a_second_optimizer_is_not_an_error) {
  halay_optimizer *optimizer = one_tensor("sgd", 1);
  halay_optimizer *other = one_tensor("sgd", 1);
  halay_sampler *sampler = make(context, 4 * (int64_t)ranks + 1, ranks, (halay_sampler_options){0});
  for (int epoch = 0; epoch < FEW_EPOCHS; epoch++) {
    int64_t weight = 0;
    for (halay_batch batch; (batch = next(sampler)).global_count > 0;) {
      if (epoch > 0) OK(halay_step(other, NULL));
      weight += batch.count;
      OK(halay_accumulate(optimizer));
      if (batch.index % 2 == 0) continue;
      step_with_weight(optimizer, weight);
      weight = 0;
    }
    OK(halay_step(other, NULL));
    step_with_weight(optimizer, weight);
  }
  halay_sampler_destroy(sampler);
  OK(halay_optimizer_destroy(other));
  OK(halay_optimizer_destroy(optimizer));
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(each_epoch_has_each_sample_once_in_the_batches_of_one_rank),
      cmocka_unit_test(every_order_is_about_as_likely),
      cmocka_unit_test(the_sample_order_is_the_same_in_every_release),
      cmocka_unit_test(ranks_that_differ_are_named),
      cmocka_unit_test(a_sampler_may_outlive_its_context),
      cmocka_unit_test(a_loop_that_counts_its_batches_cannot_step_on_the_empty_one),
      cmocka_unit_test(a_checkpoint_after_an_epochs_last_batch_resumes_before_the_empty_one),
      cmocka_unit_test(unequal_shares_are_found_in_any_accumulated_batch_and_beside_an_evaluation),
      cmocka_unit_test(an_evaluation_or_a_skipped_batch_is_not_an_error),
      cmocka_unit_test(a_loop_that_counts_and_accumulates_cannot_take_in_the_empty_batch),
      cmocka_unit_test(a_validation_batch_in_each_step_does_not_hide_unequal_shares),
      cmocka_unit_test(a_loader_may_read_ahead),
      cmocka_unit_test(the_step_checks_the_tracked_sampler_and_not_the_loaders),
      cmocka_unit_test(accumulating_over_batches_beside_a_second_optimizer_is_not_an_error),
  };
  return run_job(tests, COUNT(tests));
}
