/* A job in which one rank sends itself a signal as it enters one phase of its third step. The
 * arguments are the device, the rank, the signal's number and the phase. */
#include "collectives/engine/engine.h"
#include "runtime/step/cpu/pass.h"
#include "runtime/step/gpu/bucket.h"
#include "runtime/step/header.h"

#include "tests/support/job.h"
#include "tests/support/wrap.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

static const char *fatal_phase;
static int signal_number;
static bool is_armed;

static void enter(const char *phase) {
  if (is_armed && strcmp(phase, fatal_phase) == 0) raise(signal_number);
}

/* The linker routes the library's calls through these wrappers. */
/* NOLINTBEGIN(bugprone-reserved-identifier) */
#define PHASE(name, parameters, arguments, phase)                                                  \
  WRAP(halay_status, name, parameters) {                                                           \
    enter(phase);                                                                                  \
    return __real_##name arguments;                                                                \
  }
PHASE(engine_begin_exclusive_call, (op_engine * self, const char *call), (self, call), "before")
PHASE(step_header_exchange,
      (halay_optimizer * self, halay_status status, bool is_async, double *divisor),
      (self, status, is_async, divisor), "header")
PHASE(cpu_pass_run, (halay_optimizer * self, pass what), (self, what),
      what.allgathers == ALLGATHER_NOTHING ? "reduce" : "allgather")
PHASE(comm_allgather_ragged, (communicator * comm, void *norms, const size_t *cuts),
      (comm, norms, cuts), "norms")
PHASE(bucket_reduce, (halay_optimizer * self, size_t bucket, halay_dtype wire),
      (self, bucket, wire), "reduce")
PHASE(bucket_allgather, (halay_optimizer * self, size_t first, size_t end), (self, first, end),
      "allgather")
PHASE(op_resources_get, (op_resources_by_device * self, gpu_context *gpu, op_resources **result),
      (self, gpu, result), "named")
/* NOLINTEND(bugprone-reserved-identifier) */

/* The first rank to exit ends the job. Each surviving rank therefore appends a byte to a file once
 * it has printed, and waits until the others have done so. */
static void await_other_reports(void) {
  int file = open("reports", O_WRONLY | O_CREAT | O_APPEND, 0600);
  if (file < 0 || write(file, "", 1) != 1) abort();
  for (int nap = 0; nap < 500 && lseek(file, 0, SEEK_END) < halay_size(context) - 1; nap++)
    nanosleep(&(struct timespec){.tv_nsec = 10000000}, NULL);
  close(file);
}

int main(int argc, char **argv) {
  if (argc != 5) return EXIT_FAILURE;
  signal_number = (int)strtol(argv[3], NULL, 10);
  fatal_phase = argv[4];
  OK(halay_init(&(halay_options){HALAY_OPTIONS_DEFAULTS, .device = argv[1]}, &context));
  halay_optimizer *optimizer = one_tensor("lamb", 20000);
  halay_status status = HALAY_OK;
  for (int step = 1; status == HALAY_OK; step++) {
    float loss = 0;
    is_armed = step == 3 && halay_rank(context) == strtol(argv[2], NULL, 10);
    status = halay_step(optimizer, NULL);
    if (status == HALAY_OK) status = halay_synchronize(optimizer);
    if (status == HALAY_OK)
      status = halay_allreduce(context, "loss", &loss, 1, HALAY_F32, HALAY_SUM);
  }
  printf("rank %d: %d %s\n", halay_rank(context), status, halay_last_error());
  fflush(stdout);
  await_other_reports();
  halay_shutdown(context);
  return EXIT_FAILURE;
}
