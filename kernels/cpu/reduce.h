/* The arithmetic of kernels/math/reductions.h on host memory, by the calling thread. */
#ifndef HALAY_KERNELS_CPU_REDUCE_H
#define HALAY_KERNELS_CPU_REDUCE_H

#include "kernels/math/reductions.h"

/* Each array has `length` elements. A destination may be
 * one of the sources. */
typedef struct reduce_args {
  const void *const *sources;
  void *const *destinations;
  int source_count, destination_count;
  size_t length;
} reduce_args;

void cpu_reduce(const reduce_spec *spec, const reduce_args *args);
void cpu_convert(const reduce_spec *spec, const segment *segments, size_t count);

/* For float32 and the 16-bit floats. */
bool cpu_all_finite(const void *values, halay_dtype type, size_t length);

/* The builds of element_loops.c. */
void cpu_reduce_reference(const reduce_spec *spec, const reduce_args *args);
void cpu_reduce_avx2(const reduce_spec *spec, const reduce_args *args);

#endif
