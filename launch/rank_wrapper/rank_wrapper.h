/* mpirun starts a rank wrapper in place of each rank. The wrapper binds to the rank's CPUs, runs
 * the program, and sends the program's output and exit status to the host daemon. */
#pragma once

#define AS_RANK_WRAPPER "--as-rank-wrapper"

/* Takes argv[0], and overwrites it. */
int rank_wrapper_main(char *own_name);
