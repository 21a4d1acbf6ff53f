/* Reduces a tile at a time, in loops simple enough for the compiler to vectorize. This file is
 * compiled for the baseline and for AVX2; wider vectors would only wait for memory. */
#include "kernels/cpu/reduce.h"

#include "core/device/dtype.h"
#include "core/util.h"
#include "kernels/cpu/float16.h"

/* The analyzer loses track of a tile that one loop fills and the next reads. */
/* NOLINTBEGIN(clang-analyzer-core.uninitialized.Assign,clang-analyzer-core.CallAndMessage) */

enum { TILE_LENGTH = 512 };

typedef union __attribute__((aligned(64))) tile {
  float floats[TILE_LENGTH];
  double doubles[TILE_LENGTH];
  integer integers[TILE_LENGTH];
} tile;

typedef struct tile_args {
  const reduce_spec *spec;
  const reduce_args *args;
  compute_type compute;
  size_t first, length;
} tile_args;

/* Sets to[i] to `expression` for each i, where x stands for from[i]. */
#define MAP(to_type, from_type, expression)                                                        \
  for (size_t i = 0; i < length; i++) {                                                            \
    from_type x = ((const from_type *)from)[i];                                                    \
    ((to_type *)to)[i] = (to_type)(expression);                                                    \
  }

static bool is_compute_type(halay_dtype type) {
  return type == HALAY_F32 || dtype_bytes(type) == 8;
}

static void widen(halay_dtype type, void *to, const void *from, size_t length) {
  switch (type) {
  case HALAY_F16: widen_f16(to, from, length); break;
  case HALAY_BF16: MAP(float, uint16_t, from_bf16(x)) break;
  case HALAY_I8: MAP(int64_t, int8_t, x) break; /* NOLINT(bugprone-signed-char-misuse) */
  case HALAY_I16: MAP(int64_t, int16_t, x) break;
  case HALAY_I32: MAP(int64_t, int32_t, x) break;
  case HALAY_U16: MAP(integer, uint16_t, x) break;
  case HALAY_U32: MAP(integer, uint32_t, x) break;
  case HALAY_BOOL: MAP(integer, uint8_t, x != 0) break;
  default: MAP(integer, uint8_t, x) break;
  }
}

static void narrow_floats(halay_dtype type, void *to, const void *from, size_t length) {
  switch (type) {
  case HALAY_F16: narrow_f16(to, from, length); break;
  case HALAY_BF16: MAP(uint16_t, float, to_bf16(x)) break;
  case HALAY_F64: MAP(double, float, x) break;
  default: memmove(to, from, length * sizeof(float));
  }
}

static void doubles_to_floats(void *to, const void *from, size_t length) { MAP(float, double, x) }

static void narrow(const tile_args *self, void *to, const void *from) {
  halay_dtype type = self->spec->to;
  size_t length = self->length;
  tile floats;
  if (self->compute == COMPUTE_IN_FLOAT) {
    narrow_floats(type, to, from, length);
  } else if (dtype_bytes(type) == 8) {
    memmove(to, from, length * 8);
  } else if (self->compute == COMPUTE_IN_DOUBLE) {
    doubles_to_floats(&floats, from, length);
    narrow_floats(type, to, &floats, length);
  } else if (type == HALAY_BOOL) {
    MAP(uint8_t, integer, x != 0)
  } else if (dtype_bytes(type) == 1) {
    MAP(uint8_t, integer, x)
  } else if (dtype_bytes(type) == 2) {
    MAP(uint16_t, integer, x)
  } else {
    MAP(uint32_t, integer, x)
  }
}

/* scale and divide return where the result is: `to`, or `from` if there was nothing to do. */

#define IN_COMPUTE_TYPE(function, argument)                                                        \
  size_t length = self->length;                                                                    \
  bool has_sign = is_signed(self->spec->from);                                                     \
  if (self->compute == COMPUTE_IN_FLOAT)                                                           \
    MAP(float, float, function##_float(has_sign, x, argument))                                     \
  if (self->compute == COMPUTE_IN_DOUBLE)                                                          \
    MAP(double, double, function##_double(has_sign, x, argument))                                  \
  if (self->compute == COMPUTE_IN_INTEGER)                                                         \
  MAP(integer, integer, function##_integer(has_sign, x, argument))

static const void *scale(const tile_args *self, tile *to, const void *from, double factor) {
  if (factor == 1) return from;
  IN_COMPUTE_TYPE(scale, factor)
  return to;
}

static const void *divide(const tile_args *self, tile *to, const void *from, int divisor) {
  if (divisor == 1) return from;
  /* Multiplying by the reciprocal of a power of two gives the same bits, and is much faster. */
  if (self->compute != COMPUTE_IN_INTEGER && (divisor & (divisor - 1)) == 0)
    return scale(self, to, from, 1.0 / divisor);
  IN_COMPUTE_TYPE(divide, divisor)
  return to;
}

KERNEL_INLINE void combine_as(halay_reduction reduction, const tile_args *self, tile *to,
                              const void *from, const void *other) {
  size_t length = self->length;
  bool has_sign = is_signed(self->spec->from);
  if (self->compute == COMPUTE_IN_FLOAT)
    MAP(float, float, combine_float(reduction, has_sign, x, ((const float *)other)[i]))
  if (self->compute == COMPUTE_IN_DOUBLE)
    MAP(double, double, combine_double(reduction, has_sign, x, ((const double *)other)[i]))
  if (self->compute == COMPUTE_IN_INTEGER)
    MAP(integer, integer, combine_integer(reduction, has_sign, x, ((const integer *)other)[i]))
}

/* NOLINTNEXTLINE(misc-no-recursion): only log2(count) deep */
static const void *reduce_tree(const tile_args *self, int first, int count, tile *to) {
  if (count == 1) {
    halay_dtype type = self->spec->from;
    const void *from = (const char *)self->args->sources[first] + self->first * dtype_bytes(type);
    if (!is_compute_type(type)) widen(type, to, from, self->length);
    return scale(self, to, is_compute_type(type) ? from : to, self->spec->prescale);
  }
  tile spare;
  int half = tree_left_size(count);
  const void *left = reduce_tree(self, first, half, to);
  const void *right = reduce_tree(self, first + half, count - half, &spare);
  switch (self->spec->reduction) {
  case HALAY_MIN: combine_as(HALAY_MIN, self, to, left, right); break;
  case HALAY_MAX: combine_as(HALAY_MAX, self, to, left, right); break;
  case HALAY_PRODUCT: combine_as(HALAY_PRODUCT, self, to, left, right); break;
  default: combine_as(HALAY_SUM, self, to, left, right);
  }
  return to;
}

#ifdef BUILD_AVX2
void cpu_reduce_avx2(const reduce_spec *spec, const reduce_args *args) {
#else
void cpu_reduce_reference(const reduce_spec *spec, const reduce_args *args) {
#endif
  size_t width = dtype_bytes(spec->to);
  for (size_t first = 0; first < args->length; first += TILE_LENGTH) {
    const tile_args self = {spec, args, compute_type_of(spec), first,
                            min_size(TILE_LENGTH, args->length - first)};
    tile own;
    const void *result = reduce_tree(&self, 0, args->source_count, &own);
    result = scale(&self, &own, divide(&self, &own, result, spec->divisor), spec->postscale);
    char *narrowed = (char *)args->destinations[0] + first * width;
    narrow(&self, narrowed, result);
    for (int i = 1; i < args->destination_count; i++)
      memcpy((char *)args->destinations[i] + first * width, narrowed, self.length * width);
  }
}

/* NOLINTEND(clang-analyzer-core.uninitialized.Assign,clang-analyzer-core.CallAndMessage) */

#ifndef BUILD_AVX2
/* Every processor with AVX2 has F16C. */
void cpu_reduce(const reduce_spec *spec, const reduce_args *args) {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2")) {
    cpu_reduce_avx2(spec, args);
    return;
  }
#endif
  cpu_reduce_reference(spec, args);
}

void cpu_convert(const reduce_spec *spec, const segment *segments, size_t count) {
  size_t width = dtype_bytes(spec->to);
  bool is_plain = is_plain_copy(spec);
  for (const segment *one = segments; one < segments + count; one++) {
    if (one->length == 0 || (is_plain && one->from == one->to)) continue;
    if (!one->from)
      memset(one->to, 0, one->length * width);
    else if (is_plain)
      memcpy(one->to, one->from, one->length * width);
    else
      cpu_reduce(spec, &(reduce_args){&one->from, &one->to, 1, 1, one->length});
  }
}

/* Adding 1 to the exponent carries into the sign bit only for NaN and infinity. */
bool cpu_all_finite(const void *values, halay_dtype type, size_t length) {
  if (type == HALAY_F32) {
    uint32_t carries = 0;
    for (size_t i = 0; i < length; i++)
      carries |= (bits_of(((const float *)values)[i]) & 0x7f800000) + 0x800000;
    return carries >> 31 == 0;
  }
  uint16_t exponent = type == HALAY_F16 ? 0x7c00 : 0x7f80;
  uint16_t lowest = 0x8000 - exponent;
  uint16_t carries = 0;
  for (size_t i = 0; i < length; i++)
    carries |= (uint16_t)((((const uint16_t *)values)[i] & exponent) + lowest);
  return carries >> 15 == 0;
}
#endif
