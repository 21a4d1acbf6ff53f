/* The entry point of each build of loops.c. Each runs a whole launch on the calling thread. */
#ifndef HALAY_KERNELS_CPU_LOOPS_H
#define HALAY_KERNELS_CPU_LOOPS_H

#include "kernels/args.h"

typedef void cpu_loops(const kernel_args *args);

cpu_loops cpu_run_reference, cpu_run_avx2, cpu_run_avx512, cpu_run_neon;

#endif
