#include "tests/support/job.h"

#include <malloc.h>
#include <stdio.h>
#include <unistd.h>

static double resident_bytes(void) {
  char line[128] = "";
  FILE *file = fopen("/proc/self/statm", "re");
  assert_non_null(fgets(line, sizeof line, file));
  fclose(file);
  return getpagesize() * strtod(strchr(line, ' '), NULL);
}

/* A leak of one byte a step would reach the heap's tolerance. Resident memory has a wider one,
 * because it also grows as MPI first touches its buffers. */
TEST(memory_stays_flat_over_100000_steps) {
  halay_optimizer *optimizer = one_tensor("timm/lamb", 3000);
  double heap = 0;
  double resident = 0;
  for (int step = -5000; step < 100000; step++) {
    if (step == 0) resident = resident_bytes();
    if (step == 0) heap = (double)mallinfo2().uordblks;
    float loss = grads_of(optimizer, "w")[0] = (float)(rank + step % 3);
    OK(halay_accumulate(optimizer));
    OK(halay_param_ready(halay_optimizer_param(optimizer, 0)));
    OK(halay_step(optimizer, NULL));
    OK(halay_allreduce(context, "loss", &loss, 1, HALAY_F32, HALAY_AVERAGE));
  }
  NEAR((double)mallinfo2().uordblks, heap, 100000);
  NEAR(resident_bytes(), resident, 1 << 20);
  OK(halay_optimizer_destroy(optimizer));
}

int main(void) {
  const struct CMUnitTest tests[] = {cmocka_unit_test(memory_stays_flat_over_100000_steps)};
  return run_job(tests, COUNT(tests));
}
