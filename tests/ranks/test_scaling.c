/* Counts a step's messages and memory, and compares them with the formulas in
 * docs/performance.md. */
#include "runtime/context.h"
#include "tests/support/job.h"

#include <mpi.h>
#include <stdio.h>

enum { LENGTH = 1 << 21, MAX_RANKS = 64 };

typedef struct traffic {
  double messages, peers, bytes_off_host;
} traffic;

static traffic sent;
static bool has_sent_to[MAX_RANKS];

/* Only the messages of communicators with all ranks count, since the others stay in a host. */
int MPI_Isend(const void *data, int count, MPI_Datatype type, int to, int tag, MPI_Comm comm,
              MPI_Request *request) {
  int size = 0;
  MPI_Comm_size(comm, &size);
  if (context && size == ranks) {
    const comm_topology *topology = context->topology;
    sent.messages++;
    sent.peers += !has_sent_to[to];
    has_sent_to[to] = true;
    if (topology->hosts[to] != topology->hosts[topology->rank]) sent.bytes_off_host += count;
  }
  return PMPI_Isend(data, count, type, to, tag, comm, request);
}

static void start_counting(void) {
  sent = (traffic){0};
  memset(has_sent_to, 0, sizeof has_sent_to);
}

static double stages(void) { return ranks <= 8 ? ranks - 1 : ceil(log2(ranks)); }
static int own_host(void) { return context->topology->hosts[rank]; }

/* `least_bytes` is the size of one element as it is sent between hosts. */
static void expect_least_traffic(const char *what, double least_bytes) {
  double by_host[MAX_RANKS] = {0};
  double hosts = halay_host_count(context);
  by_host[own_host()] = sent.bytes_off_host;
  MPI_Allreduce(MPI_IN_PLACE, by_host, MAX_RANKS, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
  double least = 2 * (hosts - 1) / hosts * LENGTH * least_bytes;
  printf("%s: rank 0 sends %.0f messages to %.0f ranks; its host sends %.4f of the least\n", what,
         sent.messages, sent.peers, by_host[0] / least);
  NEAR(by_host[own_host()], least, 0.05 * least);
}

static void count_step(halay_optimizer *optimizer) {
  OK(halay_step(optimizer, NULL));
  start_counting();
  OK(halay_step(optimizer, NULL));
}

TEST(a_step_sends_the_least_between_hosts_in_few_messages) {
  static const char *const names[] = {"adamw", "lamb"};
  static const char *const strategies[] = {"hybrid", "sharded", "replicated"};
  for (size_t i = 0; i < COUNT(strategies) * COUNT(names); i++) {
    halay_optimizer_options options = {HALAY_OPTIMIZER_DEFAULTS,
                                       .strategy = strategies[i / COUNT(names)]};
    halay_optimizer *optimizer =
        one_typed_tensor(names[i % COUNT(names)], HALAY_F32, LENGTH, &options);
    count_step(optimizer);
    printf("%s ", options.strategy);
    expect_least_traffic(names[i % COUNT(names)], 4);
    halay_memory_report memory = {HALAY_MEMORY_REPORT_DEFAULTS};
    OK(halay_optimizer_memory(optimizer, &memory));
    double bucket_bytes = fmin(ranks * 0x1p18, 0x1p22);
    double hosts = halay_host_count(context);
    double owners_proxied =
        ceil((double)(ranks - halay_local_size(context)) / halay_local_size(context));
    /* A shard travels in pieces of 60 KiB, of which the last may be short. */
    double shards = (hosts - 1 + owners_proxied) * (ceil(4 * LENGTH / bucket_bytes) + 1);
    assert_true(sent.messages <= shards + sent.bytes_off_host / (60 * 1024) + 6 * stages());
    if (ranks == halay_local_size(context) * halay_host_count(context))
      assert_true(sent.peers <= hosts - 1 + stages());
    printf("  and holds %.1f MiB of staging and %.3f bytes of state a parameter\n",
           (double)memory.staging_bytes / 0x1p20, (double)memory.state_bytes / LENGTH);
    assert_true((double)memory.staging_bytes <= 9 * bucket_bytes);
    if (i / COUNT(names) == 0 && ranks == halay_local_size(context) * halay_host_count(context))
      NEAR((double)memory.state_bytes, 8.0 * LENGTH / halay_local_size(context),
           hosts * 8 * 2 * 2048);
    if (i / COUNT(names) == 1)
      NEAR((double)memory.state_bytes, 8.0 * LENGTH / hosts / halay_local_size(context),
           8 * 2 * 2048);
    OK(halay_optimizer_destroy(optimizer));
  }
}

TEST(cross_ranks_count_the_hosts_that_have_this_local_rank) {
  MPI_Comm across = MPI_COMM_NULL;
  int own = 0;
  int size = 0;
  MPI_Comm_split(MPI_COMM_WORLD, halay_local_rank(context), rank, &across);
  MPI_Comm_rank(across, &own);
  MPI_Comm_size(across, &size);
  MPI_Comm_free(&across);
  assert_int_equal(halay_cross_rank(context), own);
  assert_int_equal(halay_cross_size(context), size);
}

TEST(compression_halves_the_traffic) {
  halay_optimizer_options options = {HALAY_OPTIMIZER_DEFAULTS, .compression = HALAY_COMPRESS_BF16};
  for (int is_narrow = 0; is_narrow < 2; is_narrow++) {
    halay_optimizer *optimizer =
        one_typed_tensor("adamw", is_narrow ? HALAY_BF16 : HALAY_F32, LENGTH, &options);
    count_step(optimizer);
    expect_least_traffic("bfloat16", 2);
    OK(halay_optimizer_destroy(optimizer));
  }
}

TEST(a_named_allreduce_sends_the_least_between_hosts) {
  float *values = zeros(LENGTH, sizeof *values);
  for (int round = 0; round < 2; round++) {
    start_counting();
    OK(halay_allreduce(context, "values", values, LENGTH, HALAY_F32, HALAY_SUM));
  }
  expect_least_traffic("allreduce", 4);
  free(values);
}

TEST(a_barrier_takes_one_message_a_stage) {
  OK(halay_barrier(context, "first"));
  start_counting();
  OK(halay_barrier(context, "first"));
  printf("barrier: rank 0 sends %.0f messages to %.0f ranks\n", sent.messages, sent.peers);
  NEAR(sent.peers, stages(), 0);
}

TEST(a_partial_sum_neither_rounds_nor_overflows) {
  static const halay_dtype types[] = {HALAY_F16, HALAY_BF16};
  for (size_t i = 0; i < COUNT(types); i++) {
    float values[] = {40000, rank == 0 ? 256.0F * (float)ranks : 0, 0x1p-24F};
    uint16_t halves[3];
    float expected[3];
    halay_array wide = {values, 3, HALAY_F32};
    halay_array narrow = {halves, 3, types[i]};
    OK(halay_scale(NULL, narrow, wide, 1, NULL));
    OK(halay_scale(NULL, (halay_array){expected, 3, HALAY_F32}, narrow, 1, NULL));
    OK(halay_allreduce(context, "halves", halves, 3, types[i], HALAY_AVERAGE));
    OK(halay_scale(NULL, wide, narrow, 1, NULL));
    NEAR(values[0], expected[0], 0);
    NEAR(values[1], 256, 0);
    NEAR(values[2], expected[2], 0);
  }
  int8_t small = -120;
  float compressed = 40000;
  OK(halay_allreduce(context, "small", &small, 1, HALAY_I8, HALAY_AVERAGE));
  OK(halay_run(context,
               &(halay_op){HALAY_OP_DEFAULTS, .name = "compressed", .output = &compressed,
                           .reduction = HALAY_AVERAGE, .compression = HALAY_COMPRESS_F16},
               1));
  assert_int_equal(small, -120);
  NEAR(compressed, 40000, 32);
}

static halay_optimizer *sgd_at_rate_1(const halay_optimizer_options *options) {
  halay_optimizer *optimizer = one_typed_tensor("sgd", HALAY_F32, 1 << 18, options);
  OK(halay_optimizer_set(optimizer, "lr", 1));
  return optimizer;
}

TEST(a_compressed_step_does_not_overflow) {
  for (halay_compression type = HALAY_COMPRESS_F16; type <= HALAY_COMPRESS_BF16; type++) {
    halay_optimizer *optimizer =
        sgd_at_rate_1(&(halay_optimizer_options){HALAY_OPTIMIZER_DEFAULTS, .compression = type});
    grads_of(optimizer, "w")[0] = 40960;
    OK(halay_step(optimizer, NULL));
    NEAR(weights_of(optimizer, "w")[0], -40960, 1);
    OK(halay_optimizer_destroy(optimizer));
  }
}

/* A step uses two transports when /dev/shm has filled up between two commits. */
TEST(two_transports_in_one_step_keep_their_messages_apart) {
  halay_optimizer *optimizer = sgd_at_rate_1(NULL);
  context_transports(context)->prefers_shared_memory = false;
  OK(halay_optimizer_add(optimizer, "later", HALAY_F32, (int64_t[]){LENGTH}, 1, NULL));
  OK(halay_optimizer_commit(optimizer));
  for (int i = 0; i < 1 << 18; i++) grads_of(optimizer, "w")[i] = 1;
  OK(halay_step(optimizer, NULL));
  for (int i = 0; i < 1 << 18; i++) NEAR(weights_of(optimizer, "w")[i], -1, 1e-6);
  OK(halay_optimizer_destroy(optimizer));
}

/* After the barriers the early reduction is complete. Only full sharding leaves the step half of
 * the traffic, which is the new weights. */
TEST(buckets_marked_ready_are_reduced_before_the_step) {
  for (int is_sharded = 0; is_sharded < 2; is_sharded++) {
    halay_optimizer_options options = {HALAY_OPTIMIZER_DEFAULTS,
                                       .strategy = is_sharded ? "sharded" : NULL};
    halay_optimizer *optimizer = one_typed_tensor("sgd", HALAY_F32, LENGTH, &options);
    OK(halay_optimizer_set(optimizer, "lr", 1));
    OK(halay_step(optimizer, NULL));
    grads_of(optimizer, "w")[LENGTH - 1] = (float)(ranks * rank);
    OK(halay_param_ready(halay_optimizer_find(optimizer, "w")));
    OK(halay_barrier(context, "backward"));
    OK(halay_barrier(context, "backward"));
    start_counting();
    OK(halay_step(optimizer, NULL));
    if (is_sharded) expect_least_traffic("after an early reduction", 2);
    if (!is_sharded) assert_true(sent.bytes_off_host < 0.002 * 4 * LENGTH);
    NEAR(weights_of(optimizer, "w")[LENGTH - 1], -ranks * (ranks - 1) / 2.0, 1e-3);
    OK(halay_optimizer_destroy(optimizer));
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(a_step_sends_the_least_between_hosts_in_few_messages),
      cmocka_unit_test(cross_ranks_count_the_hosts_that_have_this_local_rank),
      cmocka_unit_test(compression_halves_the_traffic),
      cmocka_unit_test(a_named_allreduce_sends_the_least_between_hosts),
      cmocka_unit_test(a_barrier_takes_one_message_a_stage),
      cmocka_unit_test(a_partial_sum_neither_rounds_nor_overflows),
      cmocka_unit_test(a_compressed_step_does_not_overflow),
      cmocka_unit_test(buckets_marked_ready_are_reduced_before_the_step),
      cmocka_unit_test(two_transports_in_one_step_keep_their_messages_apart),
  };
  return run_job(tests, COUNT(tests));
}
