/* halay-bench: times Halay beside its baselines, in one run. */
#include "bench/c/allreduce_benchmark.h"
#include "bench/c/step_benchmark.h"
#include "cli/errors.h"
#include "cli/flags.h"

#include <stdlib.h>
#include <string.h>

int main(int argc, char **argv) {
  const char *name = argc > 1 ? argv[1] : "";
  if (strcmp(name, "step") == 0) {
    step_benchmark(argc - 1, argv + 1);
  } else if (strcmp(name, "allreduce") == 0) {
    allreduce_benchmark(argc - 1, argv + 1);
  } else {
    const command spec = {
        "Usage: [mpirun -np N] halay-bench step|allreduce [FLAG]...\n"
        "'halay-bench step --help' and 'halay-bench allreduce --help' list the flags.",
        NULL, 0};
    if (name[0] == '-') flags_parse(&spec, 2, argv);
    halay_context *context = NULL;
    check(halay_init(NULL, &context));
    check_all(context, fail("the first argument must be the benchmark: step or allreduce"));
  }
  return EXIT_SUCCESS;
}
