/* Seeded random numbers. */
#pragma once

#include "examples/train/random.h"

#include <stdbool.h>
#include <stddef.h>

static inline size_t noise_below(uint64_t *state, size_t limit) {
  return random_next(state) % limit;
}

static inline bool one_in(uint64_t *seed, size_t odds) { return noise_below(seed, odds) == 0; }

/* The values have mixed magnitudes, so that the bits of a sum depend on its order. */
static inline void noise_fill(float *values, size_t length, uint64_t seed) {
  static const float scales[] = {1, 0.3F, 0.07F, 0.001F};
  seed = random_next(&seed);
  for (size_t i = 0; i < length; i++) {
    float scale = scales[noise_below(&seed, 4)];
    values[i] = scale * random_signed(&seed);
  }
}
