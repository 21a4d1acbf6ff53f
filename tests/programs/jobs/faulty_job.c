/* A job in which rank 1 fails as the argument says. test_faults.py reads the others' output. */
#include "tests/support/model.h"

#include <signal.h>
#include <stdio.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

static void sleep_forever(int signal_number) {
  (void)signal_number;
  for (;;) pause();
}

static void interrupt_soon(void (*handler)(int)) {
  signal(SIGALRM, handler);
  setitimer(ITIMER_REAL, &(struct itimerval){.it_value.tv_usec = 50000}, NULL);
}

static void fork_a_child_that_exits(void) {
  pid_t child = fork();
  if (child == 0) exit(EXIT_SUCCESS);
  int status = -1;
  waitpid(child, &status, 0);
  if (status != 0) exit(EXIT_FAILURE);
}

static void sleep_3_s(int signal_number) {
  (void)signal_number;
  sleep(3);
}

/* Both ranks sleep for longer than the timeout, rank 0 in the middle of its wait for rank 1. */
static halay_status wait_across_a_suspension(void) {
  halay_context *short_timeout = NULL;
  halay_logs *logs = NULL;
  OK(halay_init(&(halay_options){HALAY_OPTIONS_DEFAULTS, .timeout_seconds = 2}, &short_timeout));
  OK(halay_logs_create(&logs));
  if (halay_rank(short_timeout) == 0)
    interrupt_soon(sleep_3_s);
  else
    usleep(3200000);
  OK(halay_logs_average(short_timeout, logs));
  OK(halay_shutdown(short_timeout));
  return halay_shutdown(context);
}

int main(int argc, char **argv) {
  const char *fault = argv[argc - 1];
  OK(halay_init(NULL, &context));
  if (strcmp(fault, "suspend") == 0) return wait_across_a_suspension();
  model net = model_create(context, (model_config){.optimizer = "lamb", .memory = SOME_ADOPTED});
  model_train(&net, 0, 1);
  if (strcmp(fault, "fork") == 0) {
    model_destroy(&net);
    OK(halay_shutdown(context));
    fork_a_child_that_exits();
    OK(halay_init(NULL, &context));
    return halay_shutdown(context);
  }
  if (halay_rank(context) == 1) {
    if (strcmp(fault, "return") == 0) return EXIT_SUCCESS;
    if (strcmp(fault, "die") == 0) raise(SIGKILL);
    if (strcmp(fault, "stall-between-steps") == 0) sleep_forever(0);
    interrupt_soon(sleep_forever); /* anywhere in a step, most often inside a pass */
  }
  halay_status status = HALAY_OK;
  while (status == HALAY_OK) status = halay_step(net.optimizer, NULL);
  printf("step: %d %s\n", status, halay_last_error());
  status = halay_step(net.optimizer, NULL);
  printf("again: %d %s\n", status, halay_last_error());
  printf("shutdown: %d\n", halay_shutdown(context));
  return EXIT_FAILURE;
}
