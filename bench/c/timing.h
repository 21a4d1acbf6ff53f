/* Timing variants beside each other, in one run. */
#ifndef HALAY_BENCH_TIMING_H
#define HALAY_BENCH_TIMING_H

#include "bench/c/variant.h"

enum { MAX_VARIANTS = 4, MAX_STEPS = 1000000 };

typedef struct timing {
  int64_t steps;
  variant *variants[MAX_VARIANTS]; /* Halay's first */
  double median_ms[MAX_VARIANTS];
  int count;
} timing;

/* Collective. */
void timing_run(timing *self);

/* The benchmarks. Each takes the arguments after its name, and ends the program on an error. */
void step_benchmark(int argc, char **argv);
void allreduce_benchmark(int argc, char **argv);

#endif
