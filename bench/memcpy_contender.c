/* A copy of the model on each rank: the yardstick for this machine's memory. */
#include "bench/contender.h"

#include "cli/outcome.h"

#include <stdlib.h>
#include <string.h>

typedef struct copier {
  contender base;
  float *from, *to;
  size_t length;
} copier;

static void prepare(contender *base) { fill(((copier *)base)->from, ((copier *)base)->length, 0); }

static void run(contender *base) {
  const copier *self = (copier *)base;
  memcpy(self->to, self->from, self->length * sizeof(float));
}

static void destroy(contender *base) {
  free(((copier *)base)->from);
  free(((copier *)base)->to);
  free(base);
}

contender *memcpy_contender(const trial *what) {
  size_t length = what->model.parameters;
  copier *self = allocate(1, sizeof *self);
  *self = (copier){.base = {"memcpy", "memcpy of the model", prepare, run, destroy, NULL},
                   .from = allocate(length, sizeof(float)),
                   .to = allocate(length, sizeof(float)),
                   .length = length};
  return &self->base;
}
