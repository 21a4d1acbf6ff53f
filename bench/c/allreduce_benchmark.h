#ifndef HALAY_BENCH_ALLREDUCE_BENCHMARK_H
#define HALAY_BENCH_ALLREDUCE_BENCHMARK_H

/* Times named allreduces of float32 beside MPI_Allreduce. `argv` starts at "allreduce". */
void allreduce_benchmark(int argc, char **argv);

#endif
