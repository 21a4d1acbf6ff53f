/* Between the back end, in C, and the kernels, in CUDA. */
#ifndef HALAY_KERNELS_CUDA_LAUNCH_H
#define HALAY_KERNELS_CUDA_LAUNCH_H

#include "kernels/args.h"
#include "kernels/math/reductions.h"

#include <cuda_runtime_api.h>

enum { WARP_LANES = 32, GROUP_THREADS = NORM_LANES, GROUP_WARPS = GROUP_THREADS / WARP_LANES };
/* A group's part of an array that is converted or reduced, or copied: four wide loads a thread. */
enum { ELEMENTS_PER_GROUP = 16 * GROUP_THREADS, BYTES_PER_GROUP = 64 * GROUP_THREADS };

/* A job with the host's lists copied in, to travel as a kernel's one parameter. */
typedef struct cuda_args {
  kernel_args common;
  kernel_tables tables;
  const void *sources[MAX_GPU_OPERANDS];
  void *destinations[MAX_GPU_OPERANDS];
} cuda_args;

/* The first keeps a job under 4 KiB; the second allows 65,535 sources. */
enum { MAX_SEGMENTS = 128, TREE_LEVELS = 16 };

typedef struct cuda_reduce_args {
  formula how;
  stack sources;
  void *to;
} cuda_reduce_args;

/* For a plain copy, the segments' lengths are in bytes. */
typedef struct cuda_convert_args {
  formula how;
  int count;
  unsigned first_group[MAX_SEGMENTS + 1];
  segment segments[MAX_SEGMENTS];
} cuda_convert_args;

#ifdef __cplusplus
extern "C" {
#endif

cudaError_t cuda_preload_kernels(void);
/* Any number of thread groups from 1 up does the whole job. */
cudaError_t cuda_launch_kernel(cuda_args *args, unsigned groups, cudaStream_t stream);
cudaError_t cuda_launch_reduce(cuda_reduce_args *args, unsigned groups, cudaStream_t stream);
cudaError_t cuda_launch_non_finite(cuda_reduce_args *args, unsigned groups, cudaStream_t stream);
cudaError_t cuda_launch_convert(cuda_convert_args *args, cudaStream_t stream);

#ifdef __cplusplus
}
#endif

#endif
