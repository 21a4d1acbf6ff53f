#ifndef HALAY_BENCH_STEP_BENCHMARK_H
#define HALAY_BENCH_STEP_BENCHMARK_H

/* Times a whole step beside its baselines. `argv` starts at "step". */
void step_benchmark(int argc, char **argv);

#endif
