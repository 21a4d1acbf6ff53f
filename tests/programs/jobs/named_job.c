/* Small jobs of named operations, chosen by the argument. test_diagnostics.py reads the output. */
#include "core/util.h"
#include "tests/support/job.h"

#include <stdio.h>
#include <unistd.h>

static halay_status sum(const char *name) {
  float value = 1;
  return halay_allreduce(context, name, &value, 1, HALAY_F32, HALAY_SUM);
}

/* The last rank submits an operation one second late, in the second step. */
static void straggle(void) {
  halay_optimizer *optimizer = one_tensor("sgd", 1);
  OK(halay_step(optimizer, NULL));
  OK(sum("fc1/bias"));
  if (rank == ranks - 1) nanosleep(&(struct timespec){.tv_sec = 1}, NULL);
  OK(sum("fc2/weight"));
}

static void use_awkward_names(void) {
  OK(sum("say \"hi\"\\\n\t\x01"));
  OK(sum("caf\xc3\xa9 \xff"));
  straggle();
}

static void record_a_part(void) {
  OK(sum("unseen"));
  FAILS(halay_timeline_start(context, "no/such/folder"), HALAY_ERROR_ARGUMENT,
        "cannot write the timeline no/such");
  OK(halay_timeline_start(context, rank == 0 ? "part.json" : NULL));
  FAILS(halay_timeline_start(context, "other.json"), HALAY_ERROR_ORDER, "already");
  OK(sum("seen"));
  OK(halay_timeline_stop(context));
  OK(sum("unseen"));
}

/* Rank 0 logs a metric of its own while the others go on to the step. */
static halay_status diverge(void) {
  halay_optimizer *optimizer = one_tensor("sgd", 1);
  return rank == 0 ? sum("val_loss") : halay_step(optimizer, NULL);
}

/* Rank 0 works alone for 2.5 s, as in a last save, while the others wait in `call`. */
static void finish_late(const char *call) {
  halay_optimizer *optimizer = one_tensor("sgd", 1);
  halay_process_set *set = NULL;
  halay_op lonely = {HALAY_OP_DEFAULTS, .kind = HALAY_BARRIER, .name = "lonely"};
  OK(halay_process_set_add(context, (int[]){0, 1}, 2, &set));
  if (strcmp(call, "halay_shutdown") == 0 && rank == 1) OK(halay_submit(context, &lonely, 1, NULL));
  if (rank == 0) usleep(2500000);
  if (strcmp(call, "halay_optimizer_destroy") == 0) OK(halay_optimizer_destroy(optimizer));
  if (strcmp(call, "halay_process_set_remove") == 0) OK(halay_process_set_remove(set));
  if (strcmp(call, "halay_timeline_stop") == 0) OK(halay_timeline_stop(context));
}

/* Rank 0 waits for rank 2, which hangs. Rank 1 has finished its work, so it has no timeout. */
static halay_status hang_beside_a_finished_rank(void) {
  if (rank == 2) sleep(100);
  if (rank == 1) return halay_timeline_stop(context);
  halay_status status = sum("loss");
  sleep(2); /* exiting would end the job before rank 1 has printed */
  return status;
}

/* The operations of two types fuse into two batches, and each group has a part in both. */
static void fuse_groups(void) {
  enum { GROUPS = 50 };
  static double values[GROUPS][2];
  halay_handle *handles[GROUPS];
  for (int repeat = 0; repeat < 10; repeat++) {
    for (int i = 0; i < GROUPS; i++) {
      char name[16];
      snprintf(name, sizeof name, "group %d", i);
      halay_op ops[] = {
          {HALAY_OP_DEFAULTS, .name = name, .dtype = HALAY_F64, .output = &values[i][0]},
          {HALAY_OP_DEFAULTS, .dtype = HALAY_I64, .output = &values[i][1]}};
      OK(halay_submit(context, ops, 1 + (size_t)i % 2, &handles[i]));
    }
    for (int i = 0; i < GROUPS; i++) {
      OK(halay_wait(handles[i]));
      halay_handle_free(handles[i]);
    }
  }
}

static void reduce_past_2_to_31(void) {
  const int64_t length = ((int64_t)1 << 31) + 3;
  uint8_t *values = zeros((size_t)length, 1);
  values[length - 1] = 1;
  OK(halay_allreduce(context, "long", values, length, HALAY_U8, HALAY_SUM));
  assert_int_equal(values[length - 1], ranks);
  values[length - 1] = (uint8_t)(7 + rank);
  OK(halay_broadcast(context, "long", values, length, HALAY_U8, 0));
  assert_int_equal(values[length - 1], 7);
  free(values);
}

int main(int argc, char **argv) {
  const char *job = argv[argc - 1];
  halay_status status = halay_init(NULL, &context);
  if (status == HALAY_OK) {
    rank = halay_rank(context);
    ranks = halay_size(context);
    if (strcmp(job, "straggle") == 0) straggle();
    if (strcmp(job, "names") == 0) use_awkward_names();
    if (strcmp(job, "part") == 0) record_a_part();
    if (strcmp(job, "long") == 0) reduce_past_2_to_31();
    if (strcmp(job, "fuse") == 0) fuse_groups();
    if (strcmp(job, "diverge") == 0) status = diverge();
    if (strcmp(job, "hang") == 0) status = hang_beside_a_finished_rank();
    if (strncmp(job, "halay_", strlen("halay_")) == 0) finish_late(job);
  }
  if (status == HALAY_OK) {
    status = halay_shutdown(context);
    context = NULL;
  }
  if (status == HALAY_OK) return EXIT_SUCCESS;
  printf("%d %s\n", status, halay_last_error());
  fflush(stdout);
  nap(0.4);
  halay_shutdown(context);
  return EXIT_FAILURE;
}
