#include "cli/errors.h"

#include <errno.h>
#include <stdlib.h>

void exit_with_error(void) {
  fprintf(stderr, "%s: %s\n", program_invocation_short_name, halay_last_error());
  exit(EXIT_FAILURE);
}

void check(halay_status status) {
  if (status != HALAY_OK) exit_with_error();
}

/* The mean of a 0 or 1 from each rank tells whether no rank, some ranks or all ranks failed. */
void check_all(halay_context *context, bool succeeded) {
  halay_logs *logs = NULL;
  double failed_share = 0;
  check(halay_logs_create(&logs));
  check(halay_logs_set(logs, "failed", !succeeded));
  check(halay_logs_average(context, logs));
  check(halay_logs_get(logs, "failed", &failed_share));
  halay_logs_destroy(logs);
  if (failed_share == 0) return;

  if (failed_share == 1 && halay_rank(context) == 0)
    fprintf(stderr, "%s: %s\n", program_invocation_short_name, halay_last_error());
  else if (failed_share < 1 && !succeeded)
    fprintf(stderr, "%s: on rank %d: %s\n", program_invocation_short_name, halay_rank(context),
            halay_last_error());
  check(halay_shutdown(context));
  exit(EXIT_FAILURE);
}

void *allocate(size_t count, size_t size) {
  void *memory = calloc(count ? count : 1, size);
  if (!memory)
    check(
        halay_fail(HALAY_ERROR_RESOURCE, "out of memory for %zu items of %zu bytes", count, size));
  return memory;
}
