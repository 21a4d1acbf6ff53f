/* Compares the GPU's reductions, conversions and copies with the CPU's, bit for bit. */
#pragma once

#include "core/device/dtype.h"
#include "core/util.h"
#include "kernels/cpu/float16.h"
#include "kernels/cpu/reduce.h"
#include "tests/gpu/bare_gpu.h"
#include "tests/support/noise.h"

#include <inttypes.h>
#include <string.h>

typedef enum reduce_op { CONVERT, REDUCE, COPY, FLAG_NON_FINITE, REDUCE_OPS } reduce_op;

/* MAX_ARRAYS exceeds the segments of one launch. No kernel may change the gaps between arrays. */
enum { MAX_ARRAYS = 140, GAP_BYTES = 32 };

/* All of a case's arrays lie in one image. Positions are in bytes. */
typedef struct reduce_case {
  uint64_t seed;
  reduce_op op;
  reduce_spec spec;
  int count; /* of segments, or of sources */
  size_t from[MAX_ARRAYS], to[MAX_ARRAYS], lengths[MAX_ARRAYS];
  bool is_zeros[MAX_ARRAYS];
  size_t stride, bytes;
} reduce_case;

#define PICK(seed, choices) ((choices)[noise_below(seed, LENGTH(choices))])

static reduce_spec choose_spec(reduce_op op, uint64_t *seed) {
  static const double factors[] = {1, 1, 0.25, 3, -1.7};
  static const int divisors[] = {1, 1, 3, 8};
  bool is_trained_type = op == FLAG_NON_FINITE || !one_in(seed, 4);
  reduce_spec spec = plain_copy(noise_below(seed, 1 + (is_trained_type ? HALAY_BF16 : HALAY_BOOL)));
  if (op == COPY || op == FLAG_NON_FINITE) return spec;
  if (spec.from <= HALAY_F64) spec.to = noise_below(seed, 1 + HALAY_F64);
  if (op == REDUCE && one_in(seed, 2)) spec.reduction = noise_below(seed, 1 + HALAY_PRODUCT);
  if (spec.from == HALAY_BOOL) return spec;
  spec.divisor = PICK(seed, divisors);
  spec.prescale = PICK(seed, factors);
  spec.postscale = PICK(seed, factors);
  return spec;
}

static size_t choose_length(uint64_t *seed, int count) {
  static const size_t limits[] = {9, 700, 9000};
  return noise_below(seed, limits[noise_below(seed, LENGTH(limits) - (count > 20))]);
}

/* Some arrays are aligned only to the size of their type. */
static size_t reserve(reduce_case *self, uint64_t *seed, halay_dtype type, size_t bytes) {
  size_t start = self->bytes + (one_in(seed, 6) ? dtype_bytes(type) * noise_below(seed, 4) : 0);
  self->bytes = round_up(start + bytes + GAP_BYTES, GAP_BYTES);
  return start;
}

static reduce_case choose_case(uint64_t seed) {
  static const int source_counts[] = {1, 2, 2, 3, 4, 5, 7, 8, 8, 9, 16, 17, 70};
  static const int segment_counts[] = {1, 1, 2, 3, 5, 5, 5, MAX_ARRAYS};
  reduce_case self = {.seed = seed, .op = seed % REDUCE_OPS, .count = 1, .bytes = GAP_BYTES};
  self.spec = choose_spec(self.op, &seed);
  size_t from_width = dtype_bytes(self.spec.from);
  size_t to_width = dtype_bytes(self.spec.to);
  if (self.op == REDUCE) {
    self.count = PICK(&seed, source_counts);
    size_t length = self.lengths[0] = choose_length(&seed, self.count);
    self.stride = round_up(length * from_width, GAP_BYTES) + one_in(&seed, 8) * from_width;
    self.from[0] = reserve(&self, &seed, self.spec.from, (size_t)self.count * self.stride);
    self.to[0] = reserve(&self, &seed, self.spec.to, length * to_width);
    return self;
  }
  if (self.op != FLAG_NON_FINITE) self.count = PICK(&seed, segment_counts);
  for (int i = 0; i < self.count; i++) {
    self.lengths[i] = choose_length(&seed, self.count);
    self.from[i] = reserve(&self, &seed, self.spec.from, self.lengths[i] * from_width);
    self.is_zeros[i] = self.op != FLAG_NON_FINITE && one_in(&seed, 10);
    if (self.op == FLAG_NON_FINITE)
      self.to[i] = reserve(&self, &seed, HALAY_U32, sizeof(uint32_t));
    else if (from_width == to_width && one_in(&seed, 5))
      self.to[i] = self.from[i];
    else
      self.to[i] = reserve(&self, &seed, self.spec.to, self.lengths[i] * to_width);
  }
  return self;
}

/* ---- Values. */

static void set_value(char *array, halay_dtype type, size_t index, float x) {
  if (type == HALAY_F32) ((float *)array)[index] = x;
  if (type == HALAY_F16) ((uint16_t *)array)[index] = to_f16(x);
  if (type == HALAY_BF16) ((uint16_t *)array)[index] = to_bf16(x);
  if (type == HALAY_F64) ((double *)array)[index] = (double)x / 3;
}

static bool is_nan(const char *element_bytes, halay_dtype type) {
  switch (type) {
  case HALAY_F32: return isnan(*(const float *)element_bytes);
  case HALAY_F16: return isnan(from_f16(*(const uint16_t *)element_bytes));
  case HALAY_BF16: return isnan(from_bf16(*(const uint16_t *)element_bytes));
  case HALAY_F64: return isnan(*(const double *)element_bytes);
  default: return false;
  }
}

/* Integer arrays keep the image's random bytes. A float array gets one edge value, often last. */
static void fill_array(char *array, halay_dtype type, size_t length, uint64_t *seed) {
  static const float edge_values[] = {-0.0F, 1e-40F, 3e-6F, 6e4F, 3e38F, INFINITY, -INFINITY, NAN};
  if (type > HALAY_F64 || length == 0) return;
  for (size_t i = 0; i < length; i++) set_value(array, type, i, 2 * random_signed(seed));
  size_t index = one_in(seed, 3) ? length - 1 : noise_below(seed, length);
  set_value(array, type, index, PICK(seed, edge_values));
}

static void fill_image(const reduce_case *self, char *image) {
  uint64_t seed = ~self->seed;
  for (size_t i = 0; i < self->bytes / sizeof(uint64_t); i++)
    ((uint64_t *)image)[i] = random_next(&seed);
  for (int i = 0; i < self->count; i++) {
    int array = self->op == REDUCE ? 0 : i;
    fill_array(image + self->from[array] + (size_t)i * self->stride, self->spec.from,
               self->lengths[array], &seed);
  }
  if (self->op == FLAG_NON_FINITE) memset(image + self->to[0], 0, sizeof(uint32_t));
}

/* ---- Running. */

/* NOLINTNEXTLINE(readability-non-const-parameter): the segments are written through */
static void find_segments(const reduce_case *self, char *image, segment *segments) {
  for (int i = 0; i < self->count; i++)
    segments[i] = (segment){self->is_zeros[i] ? NULL : image + self->from[i], image + self->to[i],
                            self->lengths[i]};
}

static void run_on_cpu(const reduce_case *self, char *image) {
  segment segments[MAX_ARRAYS] = {0};
  find_segments(self, image, segments);
  const segment first = segments[0];
  if (self->op == REDUCE) {
    const void *sources[MAX_ARRAYS];
    for (int i = 0; i < self->count; i++)
      sources[i] = (const char *)first.from + (size_t)i * self->stride;
    cpu_reduce_reference(&self->spec,
                         &(reduce_args){sources, &first.to, self->count, 1, first.length});
  } else if (self->op == FLAG_NON_FINITE) {
    *(uint32_t *)(image + self->to[0]) = !cpu_all_finite(first.from, self->spec.from, first.length);
  } else {
    cpu_convert(&self->spec, segments, (size_t)self->count);
  }
}

static halay_status run_on_gpu(const reduce_case *self, backend *kernels, char *image) {
  segment segments[MAX_ARRAYS] = {0};
  find_segments(self, image, segments);
  const segment first = segments[0];
  if (self->op == REDUCE)
    return kernels->reduce(kernels, &self->spec,
                           (strided_sources){first.from, self->stride, first.length, self->count},
                           first.to, NULL);
  if (self->op == FLAG_NON_FINITE)
    return kernels->flag_non_finite(kernels, self->spec.from, first, NULL);
  return kernels->convert(kernels, &self->spec, segments, (size_t)self->count, NULL);
}

static void compare(const reduce_case *self, const char *expected, char *got) {
  /* Processors differ in which NaN their arithmetic makes. */
  size_t width = dtype_bytes(self->spec.to);
  for (int i = 0; i < self->count && (self->op == CONVERT || self->op == REDUCE); i++)
    for (size_t at = self->to[i]; at < self->to[i] + self->lengths[i] * width; at += width)
      if (is_nan(expected + at, self->spec.to) && is_nan(got + at, self->spec.to))
        memcpy(got + at, expected + at, width);
  for (size_t at = 0; at < self->bytes; at++)
    if (expected[at] != got[at])
      must(FAIL(HALAY_ERROR_DEVICE,
                "in reduce case %" PRIu64 " (operation %d, %s to %s), byte %zu is not the CPU's",
                self->seed, (int)self->op, dtype_name(self->spec.from), dtype_name(self->spec.to),
                at));
}

/* Both images are pinned, and have `room` bytes. Exits at any difference. */
static void check_reduce_case(bare_gpu gpu, uint64_t seed, char *expected, char *got, size_t room) {
  const reduce_case one = choose_case(seed);
  if (one.bytes > room) must(FAIL(HALAY_ERROR_RESOURCE, "a case is too large"));
  char *on_gpu = bare_gpu_allocate(gpu, one.bytes);
  fill_image(&one, expected);
  memcpy(got, expected, one.bytes);
  run_on_cpu(&one, expected);
  must(gpu.device->copy(gpu.device, on_gpu, got, one.bytes, NULL));
  must(run_on_gpu(&one, gpu.kernels, on_gpu));
  must(gpu.device->copy(gpu.device, got, on_gpu, one.bytes, NULL));
  must(gpu.device->synchronize(gpu.device));
  compare(&one, expected, got);
  gpu.device->base.release(&gpu.device->base, on_gpu, one.bytes);
}
