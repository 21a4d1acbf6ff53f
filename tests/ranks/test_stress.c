/* Seeded operations on overlapping process sets, submitted in any order from several threads while
 * steps go on, each checked against a serial oracle. The arguments are the device and the rounds.
 */
#include "core/util.h"
#include "tests/support/noise.h"
#include "tests/support/random_op.h"

#include <mpi.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>

enum { SETS = 4, GROUPS = 48, MAX_MEMBERS = 3, THREADS = 3, STEPS = 3 };

typedef struct group {
  char name[16];
  size_t count; /* 0 if this rank has no part in it */
  random_op drawn[MAX_MEMBERS];
  halay_op ops[MAX_MEMBERS];
  halay_handle *handle;
  atomic_int callbacks;
} group;

typedef struct submitter {
  pthread_t thread;
  uint64_t seed;
  group *groups[GROUPS];
  size_t count;
} submitter;

static const char *device_name = "cpu";
static uint64_t round_count = 12;

static void count_callback(void *user, halay_handle *handle, halay_status status) {
  OK(status);
  OK(halay_wait(handle));
  ((group *)user)->callbacks++;
}

static void sleep_at_random(uint64_t *seed) {
  if (noise_below(seed, 8) == 0) nap(1e-6 * (double)noise_below(seed, 1500));
}

static void *submit_and_wait(void *argument) {
  submitter *self = argument;
  for (size_t i = 0; i < self->count; i++) {
    sleep_at_random(&self->seed);
    OK(halay_submit(context, self->groups[i]->ops, self->groups[i]->count,
                    &self->groups[i]->handle));
  }
  for (size_t i = self->count; i-- > 0;) {
    bool is_done = noise_below(&self->seed, 3) > 0;
    for (sleep_at_random(&self->seed); !is_done; nap(1e-4))
      OK(halay_poll(self->groups[i]->handle, &is_done));
    OK(halay_wait(self->groups[i]->handle));
    assert_int_equal(self->groups[i]->callbacks, self->groups[i]->ops[0].on_done != NULL);
  }
  return NULL;
}

static void add_sets(test_set *sets, uint64_t *seed) {
  for (int i = 0; i < SETS; i++) {
    size_t everyone = ((size_t)1 << ranks) - 1;
    size_t chosen = i == 0 ? everyone : 1 + noise_below(seed, everyone);
    sets[i] = (test_set){.own_rank = -1};
    for (int member = 0; member < ranks; member++) {
      if (!(chosen >> member & 1)) continue;
      if (member == rank) sets[i].own_rank = sets[i].size;
      sets[i].members[sets[i].size++] = member;
    }
    if (i == 0) continue;
    OK(halay_process_set_add(context, sets[i].members, (size_t)sets[i].size, &sets[i].handle));
    assert_int_equal(halay_process_set_rank(sets[i].handle), sets[i].own_rank);
    assert_int_equal(halay_process_set_size(sets[i].handle), sets[i].size);
  }
}

static void take_steps(halay_optimizer *optimizer) {
  for (int step = 0; step < STEPS; step++) {
    OK(halay_upload(optimizer, grads_of(optimizer, "w"), (float[]){(float)(2 * rank)},
                    sizeof(float)));
    OK(halay_param_ready(halay_optimizer_find(optimizer, "w")));
    OK(halay_step(optimizer, NULL));
  }
}

/* Every pass uses the same names. Half of them also keep their arguments, so that the engine's
 * cache of operations has both hits and changed entries. */
static void run_pass(const test_set *sets, size_t set_count, halay_optimizer *optimizer,
                     uint64_t round, uint64_t pass) {
  static group groups[GROUPS];
  submitter submitters[THREADS] = {0};
  uint64_t own = round << 20 | pass << 10 | (uint64_t)rank;
  for (uint64_t i = 0; i < GROUPS; i++) {
    uint64_t seed = round << 20 | (i % 2) * pass << 10 | i;
    const test_set *set = &sets[noise_below(&seed, set_count)];
    group *one = &groups[i];
    one->count = noise_below(&seed, 4) == 0 ? 1 + noise_below(&seed, MAX_MEMBERS) : 1;
    for (size_t part = 0; part < one->count; part++)
      random_op_create(&one->drawn[part], &one->ops[part], set, random_next(&seed), !job_has_gpu());
    snprintf(one->name, sizeof one->name, "op %d", (int)i);
    one->ops[0].name = one->name;
    one->ops[0].user = one;
    one->callbacks = 0;
    if (noise_below(&own, 3) == 0) one->ops[0].on_done = count_callback;
    if (set->own_rank < 0) one->count = 0;
    if (one->count == 0) continue;
    submitter *chosen = &submitters[noise_below(&own, THREADS)];
    size_t other = noise_below(&own, ++chosen->count);
    chosen->groups[chosen->count - 1] = chosen->groups[other];
    chosen->groups[other] = one;
  }
  for (int i = 0; i < THREADS; i++) {
    submitters[i].seed = random_next(&own);
    assert_int_equal(pthread_create(&submitters[i].thread, NULL, submit_and_wait, &submitters[i]),
                     0);
  }
  take_steps(optimizer);
  for (int i = 0; i < THREADS; i++) pthread_join(submitters[i].thread, NULL);
  for (group *one = groups; one < groups + GROUPS; one++) {
    for (size_t part = 0; part < one->count; part++)
      random_op_check(&one->drawn[part], &one->ops[part], one->handle, part);
    if (one->count > 0) halay_handle_free(one->handle);
  }
}

static void run_round(uint64_t round) {
  test_set sets[SETS];
  uint64_t seed = round;
  halay_optimizer *optimizer = one_tensor("sgd", 1);
  OK(halay_optimizer_set(optimizer, "lr", 1));
  sets[0] = (test_set){.size = ranks, .own_rank = rank, .members = {0, 1, 2, 3, 4}};
  run_pass(sets, 1, optimizer, round, 0);
  add_sets(sets, &seed);
  for (uint64_t pass = 1; pass < 3; pass++) run_pass(sets, SETS, optimizer, round, pass);
  for (int i = 1; i < SETS; i++) OK(halay_process_set_remove(sets[i].handle));
  float weight = 0;
  OK(halay_download(optimizer, &weight, weights_of(optimizer, "w"), sizeof weight));
  NEAR(weight, -3 * STEPS * (ranks - 1), 1e-4);
  OK(halay_optimizer_destroy(optimizer));
}

TEST(every_result_matches_the_oracle) {
  halay_context *usual = context;
  MPI_Comm some = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, rank < MAX_TEST_RANKS, rank, &some);
  if (ranks > MAX_TEST_RANKS) ranks = MAX_TEST_RANKS;
  for (uint64_t round = 0; round < round_count && rank < ranks; round++) {
    halay_options options = {HALAY_OPTIONS_DEFAULTS, .mpi_comm = MPI_Comm_c2f(some),
                             .device = device_name, .transport = round % 2 ? "messages" : "auto",
                             .fusion_bytes = round % 3 == 2 ? 4000 : 0};
    OK(halay_init(&options, &context));
    run_round(round);
    OK(halay_shutdown(context));
  }
  MPI_Comm_free(&some);
  context = usual;
}

int main(int argc, char **argv) {
  const struct CMUnitTest tests[] = {cmocka_unit_test(every_result_matches_the_oracle)};
  if (argc > 1) device_name = argv[1];
  if (argc > 2) round_count = strtoul(argv[2], NULL, 10);
  return run_job_on(device_name, tests, COUNT(tests));
}
