/* Timing contenders beside each other, in one run. */
#ifndef HALAY_BENCH_RACE_H
#define HALAY_BENCH_RACE_H

#include "bench/contender.h"

enum { MAX_CONTENDERS = 4, MAX_STEPS = 1000000 };

typedef struct race {
  int64_t steps;
  contender *contenders[MAX_CONTENDERS]; /* Halay's first */
  double median_ms[MAX_CONTENDERS];
  int count;
} race;

/* Collective. */
void race_run(race *self);

/* The benchmarks. Each takes the arguments after its name, and ends the program on an error. */
void step_benchmark(int argc, char **argv);
void allreduce_benchmark(int argc, char **argv);

#endif
