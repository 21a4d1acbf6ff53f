/* Which GPU and which GPU transport a rank gets, on various emulated machines. Needs two ranks. */
#include "tests/gpu/layers.h"
#include "tests/support/device_memory.h"

#include <pthread.h>
#include <stdio.h>

static char logged[4096];

static void keep_line(void *user, halay_log_level level, const char *message) {
  (void)user;
  (void)level;
  snprintf(logged + strlen(logged), sizeof logged - strlen(logged), "%s\n", message);
}

/* Calls halay_init with an environment variable set on the last rank, or on all ranks. */
static halay_status init_with(const char *variable, const char *value, bool on_all,
                              const char *device, const char *transport, halay_context **made) {
  logged[0] = '\0';
  if (on_all || rank == ranks - 1) setenv(variable, value, 1);
  halay_status status = halay_init(&(halay_options){HALAY_OPTIONS_DEFAULTS, .device = device,
                                                    .transport = transport, .log = keep_line},
                                   made);
  unsetenv(variable);
  return status;
}

static void expect_one_line(const char *text) {
  if (rank != 0) assert_string_equal(logged, "");
  if (rank == 0 && (!strstr(logged, text) || strchr(logged, '\n')[1] != '\0'))
    fail_msg("the log has: %s", logged);
}

TEST(each_rank_takes_the_gpu_of_its_local_rank) {
  int current = -1;
  assert_int_equal(cudaGetDevice(&current), cudaSuccess);
  assert_int_equal(current, rank);
  assert_int_equal(halay_gpu_index(context), rank);
  assert_string_equal(halay_device_name(context), "Emulated GPU");
  assert_string_equal(halay_transport_name(context), "nccl");
}

static void *step_once(void *optimizer) {
  OK(halay_step(optimizer, NULL));
  return NULL;
}

TEST(a_new_thread_makes_no_context_on_another_gpu) {
  halay_optimizer *optimizer = layers_create("sgd", (halay_optimizer_options){0}, 1, 0);
  pthread_t thread;
  assert_int_equal(pthread_create(&thread, NULL, step_once, optimizer), 0);
  pthread_join(thread, NULL);
  assert_int_equal(counters.gpus_with_context, 1U << rank);
  OK(halay_optimizer_destroy(optimizer));
}

TEST(a_thread_that_chooses_another_gpu_keeps_it) {
  int current = -1;
  assert_int_equal(cudaSetDevice(rank + 1), cudaSuccess);
  OK(halay_optimizer_destroy(layers_create("lamb", (halay_optimizer_options){0}, 2, 1)));
  assert_int_equal(cudaGetDevice(&current), cudaSuccess);
  assert_int_equal(current, rank + 1);
  assert_int_equal(cudaSetDevice(rank), cudaSuccess);
}

TEST(a_scheduler_may_show_each_rank_one_gpu_or_the_program_name_it) {
  halay_context *made = NULL;
  char text[32];
  snprintf(text, sizeof text, "%d", 7 - rank);
  OK(init_with("CUDA_VISIBLE_DEVICES", text, true, "auto", NULL, &made));
  assert_int_equal(halay_gpu_index(made), 0);
  assert_string_equal(halay_transport_name(made), "nccl");
  assert_string_equal(logged, "");
  OK(halay_shutdown(made));
  snprintf(text, sizeof text, "cuda:%d", 7 - rank);
  OK(init_with("DOUBLE_GPUS", "8", true, text, NULL, &made));
  assert_int_equal(halay_gpu_index(made), 7 - rank);
  OK(halay_shutdown(made));
  FAILS(init_with("DOUBLE_GPUS", "7", true, text, NULL, &made), HALAY_ERROR_UNSUPPORTED,
        "on rank 0: there is no GPU 7; CUDA finds 7");
}

TEST(without_nccl_one_line_says_why) {
  static const struct {
    const char *variable, *value;
    bool on_all;
    const char *reason;
  } cases[] = {{"DOUBLE_GPUS", "1", true, "ranks 0 and 1 share a GPU"},
               {"DOUBLE_NCCL_VERSION", "21304", true, "NCCL is version 2.13, but Halay needs 2.14"},
               {"DOUBLE_NCCL_VERSION", "2708", false, "NCCL is version 2.7,"},
               {"DOUBLE_NCCL_VERSION", "21501", false, "has 21501"}};
  for (size_t i = 0; i < COUNT(cases); i++) {
    halay_context *made = NULL;
    OK(init_with(cases[i].variable, cases[i].value, cases[i].on_all, "cuda", NULL, &made));
    assert_string_equal(halay_transport_name(made), "messages");
    expect_one_line(cases[i].reason);
    OK(halay_shutdown(made));
    FAILS(init_with(cases[i].variable, cases[i].value, cases[i].on_all, "cuda", "nccl", &made),
          HALAY_ERROR_UNSUPPORTED, cases[i].reason);
  }
}

TEST(if_one_rank_has_no_gpu_auto_takes_the_cpu_and_cuda_fails) {
  static const char *const cases[][3] = {
      {"DOUBLE_DRIVER_VERSION", "0", "no NVIDIA driver is installed"},
      {"DOUBLE_DRIVER_VERSION", "11040", "driver is for CUDA 11.4"},
      {"DOUBLE_GPUS", "0", "CUDA finds no GPU"},
      {"CUDA_VISIBLE_DEVICES", "", "CUDA_VISIBLE_DEVICES is ''"}};
  size_t handles = counters.live_handles;
  for (size_t i = 0; i < COUNT(cases); i++) {
    halay_context *made = NULL;
    OK(init_with(cases[i][0], cases[i][1], false, "auto", NULL, &made));
    assert_int_equal(halay_gpu_index(made), -1);
    assert_string_equal(halay_device_name(made), "cpu");
    expect_one_line(cases[i][2]);
    OK(halay_shutdown(made));
    FAILS(init_with(cases[i][0], cases[i][1], false, "cuda", NULL, &made), HALAY_ERROR_UNSUPPORTED,
          cases[i][2]);
  }
  assert_int_equal(counters.live_handles, handles);
}

static halay_context *deferred_context(void) {
  halay_context *made = NULL;
  faults.calls_until_error = 1;
  OK(halay_init(&(halay_options){HALAY_OPTIONS_DEFAULTS, .device = "deferred"}, &made));
  assert_int_equal(faults.calls_until_error, 1);
  faults.calls_until_error = 0;
  assert_int_equal(halay_gpu_index(made), -1);
  return made;
}

TEST(a_deferred_context_calls_no_cuda_until_it_is_bound) {
  halay_context *shared = context;
  context = deferred_context();
  int current = -1;
  FAILS(halay_bind_gpu(context, 99), HALAY_ERROR_UNSUPPORTED, "there is no GPU 99");
  OK(halay_barrier(context, "on the CPU"));
  OK(halay_bind_gpu(context, 7 - rank));
  OK(halay_bind_gpu(context, 7 - rank));
  FAILS(halay_bind_gpu(context, 8), HALAY_ERROR_ORDER, "already uses GPU");
  assert_int_equal(halay_gpu_index(context), 7 - rank);
  assert_int_equal(cudaGetDevice(&current), cudaSuccess);
  assert_int_equal(current, rank);
  layers_create("lamb", (halay_optimizer_options){0}, 2, 1);
  assert_string_equal(halay_transport_name(context), "nccl");
  OK(halay_shutdown(context));
  context = shared;
}

TEST(ranks_that_disagree_about_the_device_cannot_commit) {
  halay_context *made = deferred_context();
  halay_optimizer *optimizer = NULL;
  if (rank > 0) OK(halay_bind_gpu(made, -1));
  OK(halay_optimizer_create(made, "sgd", NULL, &optimizer));
  if (rank == 0) FAILS(halay_bind_gpu(made, -1), HALAY_ERROR_ORDER, "an optimizer on the CPU");
  OK(halay_optimizer_add(optimizer, "w", HALAY_F32, NULL, 0, NULL));
  FAILS(halay_optimizer_commit(optimizer), HALAY_ERROR_MISMATCH,
        "rank 0 has its tensors on the CPU, but rank 1 has its tensors on a GPU");
  OK(halay_shutdown(made));
}

TEST(a_rank_that_joins_unbound_still_gives_zeros_on_its_gpu) {
  size_t handles = counters.live_handles;
  halay_context *made = deferred_context();
  if (rank > 0) {
    OK(halay_bind_gpu(made, -1));
    float *value = device_floats(made, 1);
    trace_start();
    OK(halay_run(made, &(halay_op){HALAY_OP_DEFAULTS, .name = "x", .output = value, .on_gpu = true},
                 1));
    assert_true(trace_count("ncclAllReduce") > 0);
    device_free(made, value);
  }
  OK(halay_join(made, NULL));
  OK(halay_shutdown(made));
  assert_int_equal(counters.live_handles, handles);
}

TEST(settings_that_do_not_go_together_are_named) {
  halay_context *made = NULL;
  FAILS(init_with("HALAY_TRANSPORT", "shared-memory", true, "cuda", NULL, &made),
        HALAY_ERROR_UNSUPPORTED, "is the CPU's");
  FAILS(init_with("HALAY_TRANSPORT", "nccl", true, "cpu", NULL, &made), HALAY_ERROR_UNSUPPORTED,
        "needs GPUs");
  FAILS(init_with("DOUBLE_GPUS", "8", true, rank ? "cpu" : "cuda", NULL, &made),
        HALAY_ERROR_MISMATCH, "rank 0 has device 'cuda', but rank 1 has device 'cpu'");
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(each_rank_takes_the_gpu_of_its_local_rank),
      cmocka_unit_test(a_new_thread_makes_no_context_on_another_gpu),
      cmocka_unit_test(a_thread_that_chooses_another_gpu_keeps_it),
      cmocka_unit_test(a_scheduler_may_show_each_rank_one_gpu_or_the_program_name_it),
      cmocka_unit_test(without_nccl_one_line_says_why),
      cmocka_unit_test(if_one_rank_has_no_gpu_auto_takes_the_cpu_and_cuda_fails),
      cmocka_unit_test(a_deferred_context_calls_no_cuda_until_it_is_bound),
      cmocka_unit_test(ranks_that_disagree_about_the_device_cannot_commit),
      cmocka_unit_test(a_rank_that_joins_unbound_still_gives_zeros_on_its_gpu),
      cmocka_unit_test(settings_that_do_not_go_together_are_named),
  };
  return run_job_on("cuda", tests, COUNT(tests));
}
