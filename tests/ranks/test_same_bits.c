/* Options that must not change any bit of the result, and a check of that result by an oracle. */
#include "tests/support/model.h"
#include "tests/support/noise.h"

#include <fenv.h>
#include <signal.h>
#include <sys/time.h>
#include <time.h>

enum { STEPS = 2 };

static const model_config configs[] = {{.optimizer = "adamw"},
                                       {.optimizer = "adam", .max_grad_norm = 1},
                                       {.optimizer = "lamb"},
                                       {.optimizer = "lamb", .max_grad_norm = 1},
                                       {.optimizer = "sgd", .max_grad_norm = 1}};

static uint64_t train(halay_context *ctx, model_config config) {
  model net = model_create(ctx, config);
  model_train(&net, 0, STEPS);
  uint64_t digest = model_digest(&net);
  model_destroy(&net);
  return digest;
}

/* ---- The oracle: the same updates as plain serial loops, in double. */

typedef struct oracle {
  double *w, *g, *m, *v, *u;
  size_t length;
} oracle;

static void add_noise(double *sums, size_t length, uint64_t seed, double scale) {
  float *values = zeros(length, sizeof *values);
  noise_fill(values, length, seed);
  for (size_t i = 0; i < length; i++) sums[i] += scale * values[i];
  free(values);
}

static double squares(const double *values, size_t length) {
  double sum = 0;
  for (size_t i = 0; i < length; i++) sum += values[i] * values[i];
  return sum;
}

static void oracle_update(const oracle *t, const char *name, int update, double clip) {
  double c1 = 1 - pow(0.9, update);
  double c2 = 1 - pow(0.999, update);
  bool is_sgd = strcmp(name, "sgd") == 0;
  bool is_lamb = strcmp(name, "lamb") == 0;
  bool decays_gradient = is_sgd || strcmp(name, "adam") == 0;
  for (size_t i = 0; i < t->length; i++) {
    double g = t->g[i] / clip + (decays_gradient ? 0.1 * t->w[i] : 0);
    t->m[i] = 0.9 * t->m[i] + (is_sgd ? g : 0.1 * g);
    t->v[i] = 0.999 * t->v[i] + 0.001 * g * g;
    double a = t->m[i] / c1 / (sqrt(t->v[i] / c2) + (is_lamb ? 1e-6 : 1e-8));
    t->u[i] = is_sgd ? t->m[i] : a + (decays_gradient ? 0 : 0.1 * t->w[i]);
  }
  double ratio = is_lamb ? sqrt(squares(t->w, t->length) / squares(t->u, t->length)) : 1;
  for (size_t i = 0; i < t->length; i++) t->w[i] -= 0.01 * ratio * t->u[i];
}

static void oracle_step(const oracle *tensors, model_config config, int step) {
  double total = 0;
  for (int i = 0; i < MODEL_TENSORS; i++) {
    memset(tensors[i].g, 0, tensors[i].length * sizeof(double));
    for (int worker = 0; worker < ranks; worker++)
      add_noise(tensors[i].g, tensors[i].length, grad_seed(step, worker, i), 1.0 / ranks);
    total += squares(tensors[i].g, tensors[i].length);
  }
  double clip = config.max_grad_norm > 0 ? fmax(1, sqrt(total) / config.max_grad_norm) : 1;
  for (int i = 0; i < MODEL_TENSORS; i++)
    oracle_update(&tensors[i], config.optimizer, step + 1, clip);
}

/* This compares norms, because Adam magnifies the rounding error of a gradient that nearly cancels,
 * so that a single element may be far off. */
static void expect_close(const float *got, const double *want, size_t length) {
  double error = 0;
  for (size_t i = 0; i < length; i++) error += (got[i] - want[i]) * (got[i] - want[i]);
  NEAR(sqrt(error), 0, 2e-6 * sqrt(squares(want, length)));
}

TEST(weights_match_a_serial_oracle) {
  for (size_t which = 0; which < COUNT(configs); which++) {
    oracle tensors[MODEL_TENSORS];
    for (int i = 0; i < MODEL_TENSORS; i++) {
      size_t n = (size_t)model_lengths[i];
      double *all = zeros(5 * n, sizeof *all);
      tensors[i] = (oracle){all, all + n, all + 2 * n, all + 3 * n, all + 4 * n, n};
      add_noise(tensors[i].w, n, weight_seed(i), 1);
    }
    model net = model_create(context, configs[which]);
    model_train(&net, 0, STEPS);
    for (int step = 0; step < STEPS; step++) oracle_step(tensors, configs[which], step);
    for (int i = 0; i < MODEL_TENSORS; i++) {
      expect_close(halay_param_data(net.params[i]), tensors[i].w, tensors[i].length);
      free(tensors[i].w);
    }
    model_destroy(&net);
  }
}

static void expect_digest_in_every_layout(halay_context *ctx, model_config config,
                                          uint64_t expected) {
  for (int variant = 0; variant < 6; variant++) {
    config.strategy = variant % 2 ? "replicated" : "sharded";
    config.memory = (memory_kind)(variant / 2);
    config.bucket_bytes = config.memory == SOME_ADOPTED ? 20000 : 0;
    assert_int_equal(train(ctx, config), expected);
  }
}

TEST(strategy_transport_memory_buckets_and_threads_change_no_bit) {
  halay_context *messages = NULL;
  halay_context *threaded = NULL;
  OK(halay_init(&(halay_options){HALAY_OPTIONS_DEFAULTS, .transport = "messages"}, &messages));
  OK(halay_init(
      &(halay_options){HALAY_OPTIONS_DEFAULTS, .transport = "shared-memory", .threads = 3},
      &threaded));
  if (ranks > 1) assert_string_equal(halay_transport_name(messages), "messages");
  if (ranks > 1) assert_string_equal(halay_transport_name(threaded), "shared-memory");
  for (size_t i = 0; i < COUNT(configs); i++) {
    uint64_t expected = train(context, configs[i]);
    assert_same_on_all_ranks(expected);
    expect_digest_in_every_layout(messages, configs[i], expected);
    expect_digest_in_every_layout(threaded, configs[i], expected);
  }
  OK(halay_shutdown(messages));
  OK(halay_shutdown(threaded));
}

TEST(ranks_may_use_different_kernels) {
  halay_context *mixed = NULL;
  OK(halay_init(
      &(halay_options){HALAY_OPTIONS_DEFAULTS, .kernels = rank % 2 ? "auto" : "reference"},
      &mixed));
  assert_int_equal(train(mixed, configs[2]), train(context, configs[2]));
  OK(halay_shutdown(mixed));
}

static uint64_t nap_seed;
static volatile sig_atomic_t naps;

static void nap(int signal_number) {
  (void)signal_number;
  naps++;
  nanosleep(&(struct timespec){.tv_nsec = (long)noise_below(&nap_seed, 200000)}, NULL);
}

/* A timer signal delays a rank inside the passes. A delay before the step would have no effect,
 * because the exchange of the header synchronizes the ranks. */
TEST(random_delays_change_no_bit) {
  model_config config = {
      .optimizer = "lamb", .max_grad_norm = 1, .bucket_bytes = 50000, .memory = ALL_ADOPTED};
  uint64_t expected = train(context, config);
  sigaction(SIGALRM, &(struct sigaction){.sa_handler = nap, .sa_flags = SA_RESTART}, NULL);
  for (int slow = 0; slow < ranks; slow++) {
    config.memory = (memory_kind)(slow % 3);
    model net = model_create(context, config);
    if (rank == slow) setitimer(ITIMER_REAL, &(struct itimerval){{0, 400}, {0, 400}}, NULL);
    model_train(&net, 0, STEPS);
    setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL);
    assert_int_equal(model_digest(&net), expected);
    model_destroy(&net);
  }
  assert_true(naps > 0);
}

TEST(one_ranks_rounding_mode_changes_no_bit) {
  model_config config = {.optimizer = "adamw", .strategy = "replicated"};
  model net = model_create(context, config);
  for (int step = 0; step < STEPS; step++) {
    model_write_grads(&net, step, rank);
    if (rank == 0) fesetround(FE_UPWARD);
    OK(halay_step(net.optimizer, NULL));
    assert_int_equal(fegetround(), rank == 0 ? FE_UPWARD : FE_TONEAREST);
    fesetround(FE_TONEAREST);
  }
  assert_int_equal(model_digest(&net), train(context, config));
  model_destroy(&net);
}

/* Trains on `workers` micro-batches a step, divided evenly among the context's ranks. */
static uint64_t train_reproducibly(halay_context *ctx, int workers) {
  model net = model_create(ctx, (model_config){.optimizer = "lamb", .reproducible = true});
  int each = workers / halay_size(ctx);
  for (int step = 0; step < STEPS; step++) {
    for (int i = 0; i < each; i++) {
      if (i > 0) OK(halay_accumulate(net.optimizer));
      model_write_grads(&net, step, halay_rank(ctx) * each + i);
    }
    OK(halay_set_sample_weight(net.optimizer, each));
    OK(halay_step(net.optimizer, NULL));
  }
  uint64_t digest = model_digest(&net);
  model_destroy(&net);
  return digest;
}

TEST(lamb_on_split_tensors_equals_lamb_on_one_rank) {
  halay_context *alone = context_of_first(1);
  for (int each = 1; each <= 4; each *= 4) {
    uint64_t digest = train_reproducibly(context, each * ranks);
    if (each == 1) assert_int_equal(digest, train(context, (model_config){.optimizer = "lamb"}));
    if (alone) assert_int_equal(digest, train_reproducibly(alone, each * ranks));
  }
  OK(halay_shutdown(alone));
}

/* Some tensors lack a gradient in most micro-batches, and one in all of them. */
static uint64_t train_on_micro_batches(halay_context *ctx, model_config config, int total) {
  model net = model_create(ctx, config);
  int each = (total + halay_size(ctx) - 1) / halay_size(ctx);
  int first = each * halay_rank(ctx);
  int end = first + each < total ? first + each : total;
  for (int step = 0; step < 2; step++) {
    if (halay_size(ctx) > 1) OK(halay_set_micro_batches(net.optimizer, total));
    OK(halay_zero_grad(net.optimizer));
    for (int index = first; index < end; index++) {
      model_write_grads(&net, step, index);
      for (int i = 0; i < 4; i++)
        OK(halay_param_set_has_grad(net.params[2 * i + 1], i > 0 && index % (3 * i) == i));
      if (index + 1 < end || step == 1) OK(halay_accumulate(net.optimizer));
    }
    for (int i = 0; first >= end && i < 4; i++)
      OK(halay_param_set_has_grad(net.params[2 * i + 1], false));
    for (int i = 0; total % 2 && i < MODEL_TENSORS; i++) OK(halay_param_ready(net.params[i]));
    OK(halay_set_sample_weight(net.optimizer, end > first ? end - first : 0));
    OK(halay_step(net.optimizer, NULL));
  }
  uint64_t digest = model_digest(&net);
  model_destroy(&net);
  return digest;
}

TEST(any_number_of_micro_batches_gives_the_bits_of_one_rank) {
  static const int totals[] = {1, 5, 6, 9, 11, 12, 19, 26, 43};
  halay_context *alone = context_of_first(1);
  for (size_t i = 0; i < COUNT(totals); i++) {
    model_config config = {.optimizer = "lamb",
                           .reproducible = true,
                           .strategy = i % 3 ? "sharded" : "replicated",
                           .memory = i % 4 ? ALL_OWNED : SOME_ADOPTED,
                           .types = i % 2 ? MIXED_TYPES : ALL_FLOAT32};
    uint64_t digest = train_on_micro_batches(context, config, totals[i]);
    if (alone) assert_int_equal(digest, train_on_micro_batches(alone, config, totals[i]));
  }
  OK(halay_shutdown(alone));
}

TEST(a_wrong_number_of_micro_batches_is_refused) {
  model net = model_create(context, (model_config){.optimizer = "sgd", .reproducible = true});
  FAILS(halay_set_micro_batches(net.optimizer, 0), HALAY_ERROR_ARGUMENT, "*1 to 2^31");
  OK(halay_set_micro_batches(net.optimizer, 3L * ranks));
  FAILS(halay_step(net.optimizer, NULL), HALAY_ERROR_ORDER, "*has 3 of the batch's*0 time(s)");
  OK(halay_set_micro_batches(net.optimizer, rank == 0 ? 1 : ranks));
  if (ranks > 1) FAILS(halay_step(net.optimizer, NULL), HALAY_ERROR_MISMATCH, "*a total of 1 *");
  model_destroy(&net);
}

/* Trains on one full batch and then a short one. Each sample's gradient is seeded noise. */
static uint64_t train_on_a_sampler(halay_context *ctx, int64_t rest, bool tells_size) {
  enum { BATCH = 256, MICRO_BATCH = 32, LENGTH = 50 };
  halay_sampler *sampler = NULL;
  halay_optimizer *optimizer = NULL;
  OK(halay_sampler_create(
      ctx, BATCH + rest, BATCH,
      &(halay_sampler_options){HALAY_SAMPLER_DEFAULTS,
                               .micro_batch_size = tells_size ? MICRO_BATCH : 0},
      &sampler));
  OK(halay_optimizer_create(
      ctx, "sgd", &(halay_optimizer_options){HALAY_OPTIMIZER_DEFAULTS, .reproducible = true},
      &optimizer));
  OK(halay_optimizer_add(optimizer, "w", HALAY_F32, (int64_t[]){LENGTH}, 1, NULL));
  OK(halay_optimizer_commit(optimizer));
  for (int step = 0; step < 2; step++) {
    halay_batch batch = {HALAY_BATCH_DEFAULTS};
    OK(halay_sampler_next(sampler, &batch));
    OK(halay_zero_grad(optimizer));
    if (tells_size) {
      FAILS(halay_step(optimizer, NULL), HALAY_ERROR_ORDER, "*begins with halay_set_micro_batches");
      OK(halay_set_micro_batches(optimizer, (batch.global_count + MICRO_BATCH - 1) / MICRO_BATCH));
    }
    for (int64_t i = 0; i < batch.count; i++) {
      float grad[LENGTH];
      if (i > 0 && i % MICRO_BATCH == 0) OK(halay_accumulate(optimizer));
      noise_fill(grad, LENGTH, (uint64_t)batch.samples[i]);
      for (int j = 0; j < LENGTH; j++) grads_of(optimizer, "w")[j] += grad[j] / 3;
    }
    OK(halay_set_sample_weight(optimizer, (double)batch.count));
    OK(halay_step(optimizer, NULL));
  }
  uint32_t bits[LENGTH];
  uint64_t digest = 0;
  memcpy(bits, weights_of(optimizer, "w"), sizeof bits);
  for (int j = 0; j < LENGTH; j++) digest = 31 * digest + bits[j];
  halay_sampler_destroy(sampler);
  OK(halay_optimizer_destroy(optimizer));
  return digest;
}

TEST(a_short_last_batch_gives_the_bits_of_one_rank) {
  static const int64_t rests[] = {104, 1, 33, 64, 161, 255};
  halay_context *alone = context_of_first(1);
  /* Without micro_batch_size, the sampler needs a full batch to divide evenly among the ranks,
   * which it does not among 3. */
  for (int tells_size = ranks == 3; tells_size < 2; tells_size++) {
    for (size_t i = 0; i < COUNT(rests); i++) {
      uint64_t digest = train_on_a_sampler(context, rests[i], tells_size);
      if (alone) assert_int_equal(digest, train_on_a_sampler(alone, rests[i], false));
    }
  }
  OK(halay_shutdown(alone));
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(weights_match_a_serial_oracle),
      cmocka_unit_test(strategy_transport_memory_buckets_and_threads_change_no_bit),
      cmocka_unit_test(ranks_may_use_different_kernels),
      cmocka_unit_test(random_delays_change_no_bit),
      cmocka_unit_test(one_ranks_rounding_mode_changes_no_bit),
      cmocka_unit_test(lamb_on_split_tensors_equals_lamb_on_one_rank),
      cmocka_unit_test(any_number_of_micro_batches_gives_the_bits_of_one_rank),
      cmocka_unit_test(a_wrong_number_of_micro_batches_is_refused),
      cmocka_unit_test(a_short_last_batch_gives_the_bits_of_one_rank),
  };
  return run_job(tests, COUNT(tests));
}
