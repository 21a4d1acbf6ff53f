/* A copy of the model on each rank: the yardstick for this machine's memory. */
#include "bench/c/variant.h"

#include "cli/outcome.h"

#include <stdlib.h>
#include <string.h>

typedef struct host_copy {
  variant base;
  float *from, *to;
  size_t length;
} host_copy;

static void prepare(variant *base) {
  fill(((host_copy *)base)->from, ((host_copy *)base)->length, 0);
}

static void run(variant *base) {
  const host_copy *self = (host_copy *)base;
  memcpy(self->to, self->from, self->length * sizeof(float));
}

static void destroy(variant *base) {
  free(((host_copy *)base)->from);
  free(((host_copy *)base)->to);
  free(base);
}

variant *memcpy_variant(const step_config *config) {
  size_t length = config->model.parameters;
  host_copy *self = allocate(1, sizeof *self);
  *self = (host_copy){.base = {"memcpy", "memcpy of the model", prepare, run, destroy, NULL},
                      .from = allocate(length, sizeof(float)),
                      .to = allocate(length, sizeof(float)),
                      .length = length};
  return &self->base;
}
