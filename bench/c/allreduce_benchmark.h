#pragma once

/* Times named allreduces of float32 beside MPI_Allreduce. `argv` starts at "allreduce". */
void allreduce_benchmark(int argc, char **argv);
