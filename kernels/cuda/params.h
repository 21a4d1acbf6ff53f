/* The size of a thread block, and the structs that the CUDA kernels take as their parameter. */
#pragma once

#include "kernels/args.h"
#include "kernels/math/reductions.h"

enum { WARP_SIZE = 32, THREAD_BLOCK_SIZE = NORM_ACCUMULATORS };
enum { THREAD_BLOCK_WARPS = THREAD_BLOCK_SIZE / WARP_SIZE };
/* How much one thread block reduces, converts or copies at a time: four wide loads a thread. */
enum { THREAD_BLOCK_ELEMENTS = 16 * THREAD_BLOCK_SIZE };
enum { THREAD_BLOCK_BYTES = 64 * THREAD_BLOCK_SIZE };

/* A kernel_args with its tables and lists copied in, so that it can be a kernel's parameter. */
typedef struct cuda_args {
  kernel_args common;
  kernel_tables tables;
  const void *sources[MAX_GPU_OPERANDS];
  void *destinations[MAX_GPU_OPERANDS];
} cuda_args;

/* MAX_SEGMENTS keeps a kernel's parameter under CUDA's 4 KiB. TREE_LEVELS allows 65,535 sources. */
enum { MAX_SEGMENTS = 128, TREE_LEVELS = 16 };

typedef struct cuda_reduce_args {
  reduce_spec spec;
  strided_sources sources;
  void *to;
} cuda_reduce_args;

typedef struct cuda_normalize_args {
  segment values; /* from float32 to `type` */
  halay_dtype type;
  double eps;
  double *partial_squares; /* one for each thread block */
} cuda_normalize_args;

/* For a plain copy, the segments' lengths are in bytes. */
typedef struct cuda_convert_args {
  reduce_spec spec;
  int count;
  unsigned first_thread_block[MAX_SEGMENTS + 1];
  segment segments[MAX_SEGMENTS];
} cuda_convert_args;
