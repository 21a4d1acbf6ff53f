/* The arithmetic of reductions and conversions. A conversion is a reduction of one source.
 *
 * Elements are widened to a compute type: float32, float64, or 64 bits for integers and bool. Each
 * source is prescaled, the sources are combined in the pairwise order of kernels/args.h, and the
 * result is divided, postscaled and rounded once. */
#pragma once

#include "kernels/inline.h"

#include <halay/collectives.h>

typedef struct reduce_spec {
  halay_reduction reduction;
  halay_dtype from, to; /* equal, or both floating */
  int divisor;
  double prescale, postscale;
} reduce_spec;

/* Elements to copy or convert. If `from` is NULL, `to` is filled with zeros. */
typedef struct segment {
  const void *from;
  void *to;
  size_t length;
} segment;

/* Sources of `length` elements each, `stride` bytes apart. */
typedef struct strided_sources {
  const char *first;
  size_t stride, length;
  int count;
} strided_sources;

static inline reduce_spec plain_copy(halay_dtype type) {
  reduce_spec copy = {HALAY_SUM, type, type, 1, 1, 1};
  return copy;
}

static inline reduce_spec conversion(halay_dtype from, halay_dtype to, double factor) {
  reduce_spec spec = plain_copy(from);
  spec.to = to;
  spec.postscale = factor;
  return spec;
}

static inline bool is_plain_copy(const reduce_spec *spec) {
  return spec->from == spec->to && spec->divisor == 1 && spec->prescale == 1 &&
         spec->postscale == 1;
}

typedef enum compute_type { COMPUTE_IN_FLOAT, COMPUTE_IN_DOUBLE, COMPUTE_IN_INTEGER } compute_type;

static inline compute_type compute_type_of(const reduce_spec *spec) {
  if (spec->from > HALAY_F64) return COMPUTE_IN_INTEGER;
  return spec->from == HALAY_F64 ? COMPUTE_IN_DOUBLE : COMPUTE_IN_FLOAT;
}

KERNEL_INLINE bool is_signed(halay_dtype type) { return type >= HALAY_I8 && type <= HALAY_I64; }

/* Unlike in MPI and NCCL, the minimum and the maximum propagate NaN. */
#define FLOATING_ARITHMETIC(wide)                                                                  \
  KERNEL_INLINE wide combine_##wide(halay_reduction reduction, bool has_sign, wide a, wide b) {    \
    (void)has_sign;                                                                                \
    if (reduction == HALAY_MIN) return a < b || a != a ? a : b;                                    \
    if (reduction == HALAY_MAX) return a > b || a != a ? a : b;                                    \
    return reduction == HALAY_PRODUCT ? a * b : a + b;                                             \
  }                                                                                                \
  KERNEL_INLINE wide scale_##wide(bool has_sign, wide x, double factor) {                          \
    (void)has_sign;                                                                                \
    return x * (wide)factor;                                                                       \
  }                                                                                                \
  KERNEL_INLINE wide divide_##wide(bool has_sign, wide x, int divisor) {                           \
    (void)has_sign;                                                                                \
    return x / (wide)divisor;                                                                      \
  }

FLOATING_ARITHMETIC(float)  /* NOLINT(misc-redundant-expression) */
FLOATING_ARITHMETIC(double) /* NOLINT(misc-redundant-expression) */

typedef uint64_t integer;

/* Sums and products wrap. */
KERNEL_INLINE integer combine_integer(halay_reduction reduction, bool has_sign, integer a,
                                      integer b) {
  bool is_less = has_sign ? (int64_t)a < (int64_t)b : a < b;
  if (reduction == HALAY_MIN) return is_less ? a : b;
  if (reduction == HALAY_MAX) return is_less ? b : a;
  return reduction == HALAY_PRODUCT ? a * b : a + b;
}

/* Rounds toward zero, and saturates at the limits of 64 bits. */
KERNEL_INLINE integer scale_integer(bool has_sign, integer x, double factor) {
  const double two_to_63 = 9223372036854775808.0;
  double scaled = factor * (has_sign ? (double)(int64_t)x : (double)x);
  if (scaled >= (has_sign ? two_to_63 : 2 * two_to_63))
    return has_sign ? (integer)INT64_MAX : UINT64_MAX;
  if (scaled <= (has_sign ? -two_to_63 : 0)) return has_sign ? (integer)INT64_MIN : 0;
  return has_sign ? (integer)(int64_t)scaled : (integer)scaled;
}

KERNEL_INLINE integer divide_integer(bool has_sign, integer x, int divisor) {
  return has_sign ? (integer)((int64_t)x / divisor) : x / (integer)divisor;
}
