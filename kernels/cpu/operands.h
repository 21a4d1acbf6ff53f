/* Loads and stores vectors of any type, as floats. Whole vectors and a block's partial last one
 * share this code; for a whole vector, `count` is the constant LANES. */
#pragma once

#include "kernels/math/real.h"
#ifdef REAL_IS_SCALAR
#include "kernels/cpu/simd_reference.h"
#endif

#include <halay/dtype.h>
#include <stdbool.h>
#include <string.h>

/* A block's elements in one array. */
typedef struct operand {
  char *start;
  halay_dtype type;
} operand;

KERNEL_INLINE char *address_of(operand array, size_t i) {
  return array.type == HALAY_F32 ? array.start + 4 * i : array.start + 2 * i;
}

KERNEL_INLINE operand operand_at(const void *array, halay_dtype type, size_t i) {
  return (operand){address_of((operand){(char *)array, type}, i), type};
}

KERNEL_INLINE operand floats_at(const float *array, size_t i) {
  return operand_at(array, HALAY_F32, i);
}

KERNEL_INLINE real widen(real16 x, halay_dtype type) {
  return type == HALAY_BF16 ? real_from_bf16(x) : real_from_f16(x);
}

KERNEL_INLINE real load(operand from, size_t i, size_t count) {
  const void *at = address_of(from, i);
  if (from.type == HALAY_F32) return count == LANES ? load_all(at) : load_some(at, count);
  real16 x = {0};
  memcpy(&x, at, 2 * count);
  return widen(x, from.type);
}

KERNEL_INLINE real16 narrow(real x, halay_dtype type) {
  return type == HALAY_BF16 ? real_to_bf16(x) : real_to_f16(x);
}

/* A streaming store bypasses the cache, and needs an aligned array. */
KERNEL_INLINE void store_or_stream(operand to, size_t i, real x, size_t count, bool streaming) {
  void *at = address_of(to, i);
  if (to.type == HALAY_F32) {
    if (count != LANES)
      store_some(at, x, count);
    else if (streaming)
      stream_all(at, x);
    else
      store_all(at, x);
    return;
  }
  real16 narrowed = narrow(x, to.type);
  if (streaming && count == LANES)
    stream_real16(at, narrowed);
  else
    memcpy(at, &narrowed, 2 * count);
}

enum { LINE_LENGTH_16BIT = 32 };

/* Narrows floats to one cache line of a 16-bit type, and streams it to two aligned arrays;
 * second.start may be NULL. If loads come between a line's stores, the processor may flush the line
 * half written, which costs a third of a step. */
KERNEL_INLINE void stream_line(operand first, operand second, operand floats, size_t i) {
  real16 line[LINE_LENGTH_16BIT / LANES];
  for (size_t k = 0; k < LINE_LENGTH_16BIT / LANES; k++)
    line[k] = narrow(load(floats, i + k * LANES, LANES), first.type);
  for (size_t k = 0; k < LINE_LENGTH_16BIT / LANES; k++)
    stream_real16(first.start + 2 * (i + k * LANES), line[k]);
  for (size_t k = 0; second.start && k < LINE_LENGTH_16BIT / LANES; k++)
    stream_real16(second.start + 2 * (i + k * LANES), line[k]);
}

KERNEL_INLINE void store(operand to, size_t i, real x, size_t count) {
  store_or_stream(to, i, x, count, false);
}
