/* The entry point of each build of loops.c. Each runs a whole launch on the calling thread. */
#pragma once

#include "kernels/args.h"

typedef void cpu_loops(const kernel_args *args);

cpu_loops cpu_run_reference, cpu_run_avx2, cpu_run_avx512, cpu_run_neon;
