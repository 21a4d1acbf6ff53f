#include "tests/support/job.h"
#include "tests/support/noise.h"

#include <mpi.h>

static halay_sampler *make(halay_context *where, int64_t samples, int64_t batch_size,
                           halay_sampler_options options) {
  halay_sampler *sampler = NULL;
  options.size = sizeof options;
  OK(halay_sampler_create(where, samples, batch_size, &options, &sampler));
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
    halay_sampler_options options = {
        .seed = trial, .in_order = trial % 5 == 0, .drop_last = trial % 7 == 3};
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

/* Checkpoints hold only a position in it. */
TEST(the_order_never_changes) {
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
  if (ranks > 1)
    FAILS(halay_sampler_create(
              context, 10, 2,
              &(halay_sampler_options){HALAY_SAMPLER_DEFAULTS, .seed = (uint64_t)rank}, &sampler),
          HALAY_ERROR_MISMATCH, "10 samples with seed 0, but rank 1 has 10 samples with seed 1");
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(each_epoch_has_each_sample_once_in_the_batches_of_one_rank),
      cmocka_unit_test(every_order_is_about_as_likely),
      cmocka_unit_test(the_order_never_changes),
      cmocka_unit_test(ranks_that_differ_are_named),
  };
  return run_job(tests, COUNT(tests));
}
