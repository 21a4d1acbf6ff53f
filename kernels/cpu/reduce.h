/* Reductions and conversions of host memory, on the calling thread. */
#pragma once

#include "kernels/math/reductions.h"

/* Each array has `length` elements. A destination may also be a source. */
typedef struct reduce_args {
  const void *const *sources;
  void *const *destinations;
  int source_count, destination_count;
  size_t length;
} reduce_args;

void cpu_reduce(const reduce_spec *spec, const reduce_args *args);
void cpu_convert(const reduce_spec *spec, const segment *segments, size_t count);

/* `type` is float32 or a 16-bit float. */
bool cpu_all_finite(const void *values, halay_dtype type, size_t length);

/* cpu_reduce calls whichever of these the processor supports. */
void cpu_reduce_reference(const reduce_spec *spec, const reduce_args *args);
void cpu_reduce_avx2(const reduce_spec *spec, const reduce_args *args);
